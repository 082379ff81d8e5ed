targets!(quickmatch_snapshotd {
    "template_manifest" => manifest, manifest_samples;
    "template_blob" => blob, blob_samples;
    "disk_folder" => disk_folder, disk_folder_samples;
    "cxl_head" => cxl_head, cxl_head_samples;
    "cxl_catalog" => cxl_catalog, cxl_catalog_samples;
    "s3_pack" => s3_pack, s3_pack_samples;
    "peer_handshake" => peer_handshake, peer_handshake_samples;
    "peer_calls" => peer_calls, peer_calls_samples;
    "peer_replies" => peer_replies, peer_replies_samples;
});
