targets!(quickmatch_abi {
    // "name" => function, samples;
});
