targets!(quickmatch_ivshmem_device {
    // "name" => function, samples;
});
