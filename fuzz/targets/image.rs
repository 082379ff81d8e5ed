targets!(quickmatch_image {
    "zip_archive" => zip_archive, zip_archive_samples;
    "zip_entries" => zip_entries, zip_entries_samples;
    "tar_layers" => tar_layers, tar_layers_samples;
    "image_documents" => image_documents, image_documents_samples;
    "image_reference" => image_reference, image_reference_samples;
    "registry_challenge" => registry_challenge, registry_challenge_samples;
    "runtime_records" => runtime_records, runtime_records_samples;
});
