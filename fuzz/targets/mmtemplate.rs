targets!(quickmatch_mmtemplate {
    "template_contents" => contents, contents_samples;
    "template_layouts" => layouts, layouts_samples;
    "template_working_sets" => working_sets, working_sets_samples;
});
