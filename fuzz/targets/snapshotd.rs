targets!(quickmatch_snapshotd {
    // "name" => function, samples;
});
