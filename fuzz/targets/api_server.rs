targets!(quickmatch_api_server {
    // "name" => function, samples;
});
