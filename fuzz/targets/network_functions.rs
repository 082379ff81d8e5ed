targets!(quickmatch_network_functions {
    "firewall_rule" => firewall_rule, firewall_rule_samples;
    "scanner_patterns" => scanner_patterns, scanner_patterns_samples;
    "scanner_stream" => scanner_stream, scanner_stream_samples;
    "cipher_stream" => cipher_stream, cipher_stream_samples;
});
