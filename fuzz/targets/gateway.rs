targets!(quickmatch_gateway {
    // "name" => function, samples;
});
