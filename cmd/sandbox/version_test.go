package main

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhereTheVersionComesFrom(t *testing.T) {
	build := &debug.BuildInfo{Main: debug.Module{Version: "(devel)"}}
	assert.Equal(t, []string{"(devel)", "(devel)"}, []string{versionOf(nil), versionOf(build)})
	build.Settings = []debug.BuildSetting{{Key: "vcs.revision", Value: "0123456789abcdef"},
		{Key: "vcs.modified", Value: "true"}}
	assert.Equal(t, "0123456789ab+dirty", versionOf(build))
	build.Main.Version = "v1.2.3"
	assert.Equal(t, "v1.2.3", versionOf(build))
	version = "v4.5.6"
	defer func() { version = "" }()
	assert.Equal(t, "v4.5.6", versionOf(build))
}
