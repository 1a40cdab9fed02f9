//go:build linux

package image

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/provider"
)

func TestPull(t *testing.T) {
	f, r, l := newFixture(t), imagetest.StartRegistry(t, false), imagetest.NewLayout(t)
	foreign := saying(t, "foreign")
	foreign.Arch = "s390x"
	first := l.Index(l.Add(foreign), l.Add(saying(t, "first")))
	ref := r.Push(l, first, "team/app", "latest")
	f.says(strings.TrimSuffix(ref, ":latest"), "first")
	assert.Equal(t, map[string]int{"download": 2, "unpack": 2}, f.steps)

	r.Push(l, l.Add(saying(t, "second")), "team/app", "latest")
	f.says(ref, "first")
	f.pull = true
	f.says(ref, "second")
	f.says(r.Host+"/team/app@"+first.Digest.String(), "first")
	assert.Equal(t, 3, f.steps["download"], "the shared layer came once")
	f.refuses(r.Host+"/team/app:other", provider.ErrImageNotFound, "check its name and tag")

	r.Stop()
	_, err := f.prepare(ref)
	assert.ErrorContains(t, err, "check that it can be reached")
	f.pull = false
	f.says(ref, "second")
}

func TestARegistryServesACorruptLayer(t *testing.T) {
	f, r, l := newFixture(t), imagetest.StartRegistry(t, false), imagetest.NewLayout(t)
	desc := l.Add(saying(t, "whole"))
	ref := r.Push(l, desc, "app", "1")
	var m ocispec.Manifest
	l.Read(desc, &m)
	hex := m.Layers[1].Digest.Encoded()
	stored := filepath.Join(r.Storage, "docker/registry/v2/blobs/sha256", hex[:2], hex, "data")
	good, err := os.ReadFile(stored)
	require.NoError(t, err)

	require.NoError(t, os.WriteFile(stored, []byte(strings.Replace(string(good), "whole", "wrong", 1)), 0o644))
	f.refuses(ref, provider.ErrBadImage, hex)
	require.NoError(t, os.WriteFile(stored, good, 0o644))
	f.says(ref, "whole")
}

func TestAPrivateRegistry(t *testing.T) {
	r, l := imagetest.StartRegistry(t, true), imagetest.NewLayout(t)
	ref := r.Push(l, l.Add(saying(t, "private")), "app", "1")
	bin := t.TempDir()
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	helper := fmt.Sprintf("#!/bin/sh\n[ \"$1 $(cat)\" = 'get %s' ] && echo '{\"Username\":%q,\"Secret\":%q}'", r.Host,
		imagetest.User, imagetest.Password)
	require.NoError(t, os.WriteFile(filepath.Join(bin, "docker-credential-test"), []byte(helper), 0o755))
	auths := func(key, password string) string {
		return fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, key,
			base64.StdEncoding.EncodeToString([]byte(imagetest.User+":"+password)))
	}
	with := func(config string) *fixture {
		f := newFixture(t)
		require.NoError(t, os.WriteFile(filepath.Join(os.Getenv("DOCKER_CONFIG"), "config.json"), []byte(config), 0o600))
		return f
	}

	for _, config := range []string{
		auths(r.Host, imagetest.Password), "\ufeff" + auths("https://"+r.Host+"/v2/", imagetest.Password) + "\r\n",
		`{"credsStore":"test"}`, fmt.Sprintf(`{"credsStore":"absent","credHelpers":{%q:"test"}}`, r.Host),
	} {
		with(config).says(ref, "private")
	}
	for _, config := range []string{"", auths(r.Host, "wrong"), auths("other.test", imagetest.Password)} {
		with(config).refuses(ref, provider.ErrImageNotFound, "docker login "+r.Host)
	}
	with(`{"credsStore":"absent"}`).refuses(ref, provider.ErrImageNotFound, `"docker-credential-absent" is not installed`)
	with(`{"auths":`).refuses(ref, provider.ErrImageNotFound, "config.json: unexpected end of JSON")

	podman := func(variable, key string) *fixture {
		f := with(`{"credsStore":"absent"}`)
		writeConfig(t, variable, "containers/auth.json", auths(key, imagetest.Password))
		return f
	}
	podman("XDG_RUNTIME_DIR", r.Host).says(ref, "private")
	podman("XDG_CONFIG_HOME", r.Host+"/app").says(ref, "private")
	podman("XDG_CONFIG_HOME", r.Host+"/other").refuses(ref, provider.ErrImageNotFound, "denied access")
}

// writeConfig writes a file in the directory that an environment variable names.
func writeConfig(t *testing.T, variable, name, text string) {
	path := filepath.Join(os.Getenv(variable), name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func TestAPublicPullNeedsNoWorkingLogin(t *testing.T) {
	m := startMock(t)
	m.set(func() {
		m.answer = func(w http.ResponseWriter, r *http.Request) bool {
			switch {
			case r.URL.Path == "/token":
				fmt.Fprint(w, `{"token":"anybody"}`)
			case r.Header.Get("Authorization") != "Bearer anybody":
				w.Header().Set("WWW-Authenticate", `Bearer realm="`+m.server.URL+`/token",service="mock"`)
				w.WriteHeader(http.StatusUnauthorized)
			default:
				return false
			}
			return true
		}
	})
	for _, config := range []string{`{"credsStore":"desktop.exe"}`, "not JSON"} {
		f := newFixture(t)
		writeConfig(t, "DOCKER_CONFIG", "config.json", config)
		f.says(m.ref, "pulled")
	}
}
