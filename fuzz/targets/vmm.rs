targets!(quickmatch_vmm {
    // "name" => function, samples;
});
