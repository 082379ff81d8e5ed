//! Lambda's `FunctionConfiguration`.

use serde_json::{Value, json};

use super::tidy;
use crate::deployment::{Deployment, State};
use crate::function::{Function, ImageConfig, Target};

/// Its ARN ends in `qualifier`.
pub fn configuration(deployment: &Deployment, qualifier: Option<&str>) -> Value {
    let function @ Function { package, settings, .. } = &deployment.function;
    let apply_on = if settings.snap_start { "PublishedVersions" } else { "None" };
    let layers = settings.layers.iter().map(|it| json!({"Arn": it.arn, "CodeSize": it.blob.size}));
    let has_image_config = settings.image_config != ImageConfig::default();
    let mut reply = json!({
        "FunctionName": function.name,
        "FunctionArn": Target { qualifier, ..function.target() }.arn(),
        "Version": function.version,
        "RevisionId": function.revision_id,
        "LastModified": function.last_modified,
        "PackageType": if package.is_zip() { "Zip" } else { "Image" },
        "CodeSize": package.blob.size,
        "CodeSha256": package.code_sha256(),
        "Runtime": settings.runtime,
        "Handler": settings.handler,
        "Role": settings.role,
        "Description": settings.description,
        "Timeout": settings.timeout_s,
        "MemorySize": settings.memory_mib,
        "Architectures": ["x86_64"],
        "SnapStart": {"ApplyOn": apply_on, "OptimizationStatus": "Off"},
        "Environment": (!settings.variables.is_empty()).then(|| json!({"Variables": settings.variables})),
        "Layers": (!settings.layers.is_empty()).then(|| Value::from_iter(layers)),
        "ImageConfigResponse": has_image_config.then(|| json!({"ImageConfig": settings.image_config})),
    });
    settings.noted.echo(&function.name, &mut reply);

    let (state, update, code, why) = match deployment.state() {
        State::Pending => (
            "Pending",
            "InProgress",
            Some("Creating"),
            Some("The function is being created.".into()),
        ),
        State::Updating => ("Active", "InProgress", None, None),
        State::Active => ("Active", "Successful", None, None),
        State::Failed(why) if deployment.has_elder() => {
            ("Active", "Failed", Some("InternalError"), Some(why))
        }
        State::Failed(why) => ("Failed", "Failed", Some("InternalError"), Some(why)),
    };
    let warning = deployment.prepared().and_then(|template| template.warning());
    let reasons =
        Vec::from_iter(why.iter().cloned().chain(warning).chain(settings.noted.warnings()));
    reply["State"] = state.into();
    reply["StateReasonCode"] = code.into();
    reply["StateReason"] = (!reasons.is_empty()).then(|| reasons.join(" ")).into();
    reply["LastUpdateStatus"] = update.into();
    reply["LastUpdateStatusReasonCode"] = code.into();
    reply["LastUpdateStatusReason"] = why.into();
    tidy(reply)
}
