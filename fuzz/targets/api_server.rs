targets!(quickmatch_api_server {
    "channel" => channel, channel_samples;
    "url_reply" => url_reply, url_reply_samples;
    "node_message" => node_message, node_message_samples;
    "signature" => signature, signature_samples;
    "function_request" => function_request, function_request_samples;
    "bundle" => bundle, bundle_samples;
    "template_details" => template_details, template_details_samples;
});
