targets!(quickmatch_protocol {
    "control_request" => control_request, control_request_samples;
    "control_report" => control_report, control_report_samples;
    "greeting" => greeting, greeting_samples;
});
