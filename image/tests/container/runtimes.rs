//! Starting a function from a container image, and keeping one as a runtime.

use quickmatch_image::{FunctionImage, FunctionSpec, Launch, Runtime, RuntimeStore};

use super::*;

fn launch(handler: &str, start: impl FnOnce(&FunctionSpec) -> Launch) -> Launch {
    let variables = &BTreeMap::from([("COLOUR".into(), "blue".into())]);
    let (name, version, region) = ("f", "$LATEST", "us-east-1");
    start(&FunctionSpec { name, version, handler, region, memory_mib: 128, variables })
}

#[track_caller]
fn assert_sets(launch: &Launch, pairs: &[&str]) {
    for pair in pairs {
        assert!(launch.env.iter().any(|it| it == pair), "{pair} in {:?}", launch.env);
    }
}

#[test]
fn lambdas_variables_and_the_functions_come_before_the_images() {
    let (container, _) = import(&stack(&[])).unwrap();
    let launch = launch("", |function| container.launch(function));
    assert_eq!(launch.argv, ["/lambda-entrypoint.sh", "app.handler"]);
    assert_sets(
        &launch,
        &["PATH=/var/lang/bin", "COLOUR=blue", "AWS_REGION=us-east-1", "_HANDLER=own"],
    );
}

#[test]
fn a_runtime_from_an_image_lasts_until_it_is_removed() {
    let (folder, name) = (TempDir::new().unwrap(), Runtime::Node(22));
    let store = || RuntimeStore::new(folder.path());
    let import = |archive: &[u8]| store().import(name, Source::Archive(&file_of(archive)), "base");
    assert!(store().image(name).unwrap_err().to_string().contains("add nodejs22.x --image"));

    import(&stack(&[])).unwrap();
    let mut bare = configuration(&[]);
    bare["config"] = Value::Null;
    let refusal = import(&layout(|blobs| blobs.manifest(&bare, &[]))).unwrap_err();
    assert!(refusal.to_string().contains("no ENTRYPOINT"));

    let image = store().image(name).unwrap();
    assert!(store().available().contains(&name) && image.path().is_file());
    assert_eq!(image.origin(), Some("base"));
    let launch = launch("index.main", |function| image.launch(function));
    assert_eq!(launch.argv, ["/lambda-entrypoint.sh", "index.main"]);
    assert_sets(
        &launch,
        &["PATH=/var/lang/bin", "_HANDLER=index.main", "AWS_EXECUTION_ENV=AWS_Lambda_nodejs22.x"],
    );

    let record = folder.path().join("nodejs22.x/container.json");
    let newer = fs::read_to_string(&record).unwrap().replace("\"format\":1", "\"format\":2");
    fs::write(record, newer).unwrap();
    assert!(store().image(name).unwrap_err().to_string().contains("from a newer Quickmatch"));
    assert!(store().remove(name).unwrap() && !store().available().contains(&name));
}

#[test]
fn a_provided_image_with_no_client_runs_the_functions_bootstrap() {
    let folder = TempDir::new().unwrap();
    let (store, name) = (RuntimeStore::new(folder.path()), Runtime::ProvidedAl2023);
    let argv = |file, bootstrap_in_layer| {
        store.import(name, Source::Archive(&file_of(&stack(&[&[(FILE, file, "")]]))), "").unwrap();
        let (image, code) = (store.image(name).unwrap(), FunctionImage { bootstrap_in_layer });
        launch("h", |function| image.launch_with(function, &code)).argv
    };
    assert_eq!(argv("a", false), ["/var/task/bootstrap"]);
    assert_eq!(argv("a", true), ["/opt/bootstrap"]);
    assert_eq!(argv("var/runtime/bootstrap", false), ["/lambda-entrypoint.sh", "h"]);
}
