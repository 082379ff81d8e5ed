targets!(quickmatch_mmtemplate {
    // "name" => function, samples;
});
