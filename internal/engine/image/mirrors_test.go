//go:build linux

package image

import (
	"fmt"
	"testing"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
)

func TestAMirrorIsTriedFirst(t *testing.T) {
	origin, l := startMock(t), imagetest.NewLayout(t)
	mirror := imagetest.StartRegistry(t, false)
	host := origin.server.Listener.Addr().String()
	t.Setenv(mirrorsVariable, host+"=http://"+mirror.Host+"/cache/")
	newFixture(t).says(origin.ref, "pulled") // which the mirror lacks

	mirror.Push(l, l.Add(saying(t, "mirrored")), "cache/app", "1")
	origin.server.Close()
	newFixture(t).says(origin.ref, "mirrored")
	mirror.Stop()
	_, err := newFixture(t).prepare(origin.ref)
	assert.ErrorContains(t, err, "the mirror "+mirror.Host+" failed too")
}

func TestMirrorsComeFromTheMachinesConfiguration(t *testing.T) {
	newFixture(t)
	writeConfig(t, "XDG_CONFIG_HOME", "docker/daemon.json", "\ufeff"+`{"registry-mirrors": ["https://user:dummy@near.test/"]}`+"\r\n")
	writeConfig(t, "XDG_CONFIG_HOME", "containers/registries.conf", `
		unqualified-search-registries = ["far.test"]
		[[registry]]
		location = "far.test"
		mirror = [{location = "near.test/far"}, {location = "pinned.test", pull-from-mirror = "digest-only"}]
		[[registry]]
		prefix = "far.test/team"
		location = "moved.test/crew"
		[[registry]]
		prefix = "*.blocked.test"
		blocked = true`)
	writeConfig(t, "XDG_CONFIG_HOME", "containers/registries.conf.d/1.conf",
		"[[registry]]\r\nlocation = 'bare.test'\r\n[[registry.mirror]]\r\nlocation = 'word'\r\n")
	pin := "@" + digest.FromString("").String()
	for ref, want := range map[string]string{
		"far.test/app:1":       "[near.test/far/app:1 far.test/app:1]",
		"far.test/app" + pin:   "[near.test/far/app" + pin + " pinned.test/app" + pin + " far.test/app" + pin + "]",
		"far.test/team/app:1":  "[moved.test/crew/app:1]",
		"far.test/teams:1":     "[near.test/far/teams:1 far.test/teams:1]",
		"other.test/app:1":     "[other.test/app:1]",
		"python:3":             "[near.test/library/python:3 ",
		"a.blocked.test/app:1": "blocks *.blocked.test",
		"bare.test/app:1":      "[bare.test/app:1]",
	} {
		name, err := reference.ParseDockerRef(ref)
		require.NoError(t, err)
		assert.Contains(t, fmt.Sprintln(mirroredNames(name)), want)
	}

	writeConfig(t, "XDG_CONFIG_HOME", "containers/registries.conf", "[[registry")
	_, err := (&fixture{T: t, cache: t.TempDir()}).prepare(startMock(t).ref)
	assert.ErrorContains(t, err, "read mirrors from")
	assert.NotContains(t, err.Error(), "can be reached")
}
