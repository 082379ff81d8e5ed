targets!(quickmatch_libos {
    // "name" => function, samples;
});
