package core_test

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func binds(pairs ...string) (list []sandbox.Bind) {
	for i := 0; i < len(pairs); i += 2 {
		list = append(list, sandbox.Bind{Host: pairs[i], Guest: pairs[i+1]})
	}
	return list
}

func TestABadSpecNamesItsFault(t *testing.T) {
	top, dir := testenv.TempDir(t), t.TempDir()
	stateDir := filepath.Join(top, "state")
	e := newFake(sandbox.Wasm, provider.Binds)
	m := open(t, sandbox.Config{DefaultImage: "image", StateDir: stateDir}, e)
	for want, spec := range map[string]sandbox.Spec{
		"unknown isolation":          {Isolation: 64},
		"unknown persistence":        {Persistence: 9},
		"choose from fake-wasm":      {Provider: "other"},
		"use NAME[:TAG]":             {Image: "Not An Image"},
		"needs a path":               {Image: "dir:"},
		"must be absolute":           {Dir: "relative"},
		"lifetime":                   {Lifetime: -1},
		"cannot name an environment": {Env: map[string]string{"A=B": ""}},
		"value of A has a NUL":       {Env: map[string]string{"A": "\x00"}},
		"memory limit of 512 bytes":  {Limits: sandbox.Limits{Memory: 512}},
		"CPU limit of NaN":           {Limits: sandbox.Limits{CPUs: math.NaN()}},
		"process limit of -2":        {Limits: sandbox.Limits{Processes: -2}},
		"below /":                    {Binds: binds(dir, "/a/..")},
		"sandbox provides":           {Binds: binds(dir, "/proc/x")},
		"overlap":                    {Binds: binds(dir, "/a/b", dir, "/a")},
		"bind of " + dir:             {Binds: binds(filepath.Join(dir, "missing"), "/a")},
		"own files in " + stateDir:   {Binds: binds(top, "/a")},
		"would let the guest reach":  {Image: "dir:" + filepath.Join(stateDir, "cache")},
	} {
		_, err := m.Create(t.Context(), spec)
		assert.ErrorIs(t, err, sandbox.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	assert.Zero(t, e.probes.Load())

	_, err := open(t, sandbox.Config{}, e).Create(t.Context(), sandbox.Spec{})
	assert.ErrorContains(t, err, "no image; set Spec.Image or Config.DefaultImage")
}

func TestABadConfigIsRefused(t *testing.T) {
	one := []provider.Provider{newFake(sandbox.Wasm)}
	for want, cfg := range map[string]sandbox.Config{
		"no providers":         {},
		"is nil":               {Providers: []provider.Provider{nil}},
		"two providers":        {Providers: append(one, one...)},
		"exactly one boundary": {Providers: []provider.Provider{newFake(sandbox.Wasm | sandbox.MicroVM)}},
		"LeaseTime is 180ns":   {Providers: one, LeaseTime: 180},
		"can only come last":   {Providers: one, Ceiling: &sandbox.Ceiling{Images: []string{"python*"}}},
	} {
		cfg.StateDir = t.TempDir()
		_, err := sandbox.Open(t.Context(), cfg)
		assert.ErrorIs(t, err, sandbox.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
}

func TestCeiling(t *testing.T) {
	top := testenv.TempDir(t)
	at := func(name string) string { return filepath.Join(top, name) }
	for _, dir := range []string{"images/a", "images-other", "shared/sub", "private"} {
		require.NoError(t, os.MkdirAll(at(dir), 0o755))
	}
	require.NoError(t, os.Symlink("../private", at("shared/link")))
	require.NoError(t, os.Symlink("../private", at("images/link")))

	for _, name := range []string{"shared/own", "shared/others"} {
		require.NoError(t, os.WriteFile(at(name), nil, 0o600))
	}
	if os.Chown(at("shared/others"), 4242, 4242) != nil {
		require.NoError(t, os.Remove(at("shared/others"))) // which is refused too
	}

	all := []sandbox.Feature{provider.Binds, provider.MemoryLimit, provider.DiskLimit, provider.NewPrivileges,
		provider.HostImage}
	allowed := newFake(sandbox.UserKernel, all...)
	m := open(t, sandbox.Config{DefaultImage: "default", Ceiling: &sandbox.Ceiling{
		Isolation: sandbox.UserKernel,
		Images:    []string{"python:*", "registry.test/team/*", "exact:1", "dir:" + at("images") + "/*"},
		Binds:     []sandbox.Bind{{Host: at("shared")}},
		Limits:    sandbox.Limits{Memory: 512 << 20},
	}}, newFake(sandbox.Container, all...), allowed)

	for _, spec := range []sandbox.Spec{
		{}, {Isolation: sandbox.Container | sandbox.UserKernel}, {Image: "python:3.13"}, {Image: "registry.test/team/a/b:1"},
		{Image: "exact:1"}, {Image: "dir:" + at("images/a")}, {Binds: binds(at("shared/sub"), "/a")},
		{Binds: binds(at("shared/own"), "/a")},
	} {
		route, err := m.Route(t.Context(), spec)
		require.NoError(t, err, "%+v", spec)
		assert.Equal(t, allowed.name, route.Provider)
		assert.EqualValues(t, 512<<20, route.Limits.Memory)
	}
	for _, spec := range []sandbox.Spec{
		{Egress: egress.Policy{Allow: []string{"a.test"}}},
		{Isolation: sandbox.Container}, {AllowNewPrivileges: true},
		{Image: "host"}, {Image: "exact:10"}, {Image: "python:5000/elsewhere"}, {Image: "registry.test/team-b/a"},
		{Image: "dir:" + at("images-other")}, {Image: "dir:" + at("images") + "/../private"},
		{Image: "dir:" + at("images/link")},
		{Image: "dir:" + at("missing")}, {Image: "oci:" + at("images/a")},
		{Binds: binds(at("private"), "/a")}, {Binds: binds(at("shared/link"), "/a")}, {Binds: binds(at("missing"), "/a")},
		{Binds: []sandbox.Bind{{Host: at("shared"), Guest: "/a", Writable: true}}},
		{Binds: []sandbox.Bind{{Host: at("shared"), Guest: "/a", Sockets: true}}}, {Binds: binds(at("shared/others"), "/a")},
		{Limits: sandbox.Limits{Memory: 1 << 30}}, {Limits: sandbox.Limits{Disk: sandbox.Unlimited}},
		{Limits: sandbox.Limits{Disk: 1 << 40}},
	} {
		_, err := m.Create(t.Context(), spec)
		assert.ErrorIs(t, err, sandbox.ErrOverCeiling, "%+v", spec)
	}
}
