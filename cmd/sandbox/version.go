package main

import (
	"cmp"
	"fmt"
	"runtime/debug"
)

// version is set by a release's build, with -ldflags "-X main.version=...".
var version string

const unknownVersion = "(devel)"

// versionOf returns the version that --version prints. build is nil if the program has no record of its build.
func versionOf(build *debug.BuildInfo) string {
	if version != "" || build == nil {
		return cmp.Or(version, unknownVersion)
	}
	if module := build.Main.Version; module != "" && module != unknownVersion {
		return module
	}
	settings := map[string]string{}
	for _, setting := range build.Settings {
		settings[setting.Key] = setting.Value
	}
	revision := fmt.Sprintf("%.12s", settings["vcs.revision"])
	if settings["vcs.modified"] == "true" {
		revision += "+dirty"
	}
	return cmp.Or(revision, unknownVersion)
}
