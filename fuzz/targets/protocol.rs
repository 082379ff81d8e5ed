targets!(quickmatch_protocol {
    // "name" => function, samples;
});
