"""The real AWS provider, under OpenTofu."""

import shutil

from harness import PATIENCE, PYTHON, REPOSITORY, TARGET, Function, make_zip, run, source_zip

TOFU = TARGET / "tofu"


def test_the_provider_creates_plans_no_change_updates_and_destroys(server, tmp_path):
    shutil.copy(REPOSITORY / "tests/terraform/main.tf", tmp_path)
    (tmp_path / "layer.zip").write_bytes(make_zip({"edition": "shared"}))
    [provider] = TOFU.glob("plugins/**/terraform-provider-aws_*")
    # So that it needs no `init`, and asks no registry.
    override = (
        f'provider_installation {{\n dev_overrides {{ "hashicorp/aws" = "{provider.parent}" }}\n}}'
    )
    (tmp_path / "tofurc").write_text(override)
    env = server.env | {"TF_CLI_CONFIG_FILE": str(tmp_path / "tofurc"), "TF_VAR_runtime": PYTHON}

    def tofu(*args):
        done = run(
            TOFU / "bin/tofu", *args, "-no-color", env=env, cwd=tmp_path, timeout=3 * PATIENCE
        )
        assert done.returncode == 0, done.stdout + done.stderr

    for colour, version in [("red", "1"), ("blue", "2")]:
        env["TF_VAR_colour"] = colour
        (tmp_path / "app.zip").write_bytes(source_zip("edition", {"edition": version}))
        tofu("apply", "-auto-approve")
        expected = {"code": version, "layer": "shared", "colour": colour, "version": version}
        assert Function(server, "planned:live").invoke().value == expected
        tofu("plan", "-detailed-exitcode")
    tofu("destroy", "-auto-approve")
    assert server.names() == []
    assert server.client.list_layer_versions(LayerName="planned")["LayerVersions"] == []
