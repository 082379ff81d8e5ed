targets!(quickmatch_image {
    // "name" => function, samples;
});
