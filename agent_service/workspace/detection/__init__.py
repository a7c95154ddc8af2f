"""Works out a project's setup and toolchains from its manifests."""
