"""Makes the installed vLLM pass for a release that podllm has not been checked with."""

UNKNOWN = "99.0.0"


def claim_unknown_release(folder, build):
    """The claim holds for a process that has `folder` first on its path."""
    record = folder / f"{build.replace('-', '_')}-{UNKNOWN}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {build}\nVersion: {UNKNOWN}\n")
