//go:build linux

package main

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func TestRun(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		run := func(args ...string) outcome { return u.pipe("input", append([]string{"run", provider}, args...)...) }
		assert.Equal(u, outcome{0, "42\n", ""}, run("--", "python3", "-c", "print(6*7)"))
		assert.Equal(u, outcome{7, "out\n", "err\n"}, run("sh", "-c", "echo out; echo err >&2; exit 7"))
		assert.Equal(u, outcome{0, "", ""}, run("cat"))
		assert.Equal(u, outcome{0, "input", ""}, run("-i", "cat"))
		assert.Equal(u, outcome{0, "24 80\r\n", ""}, run("-t", "stty", "size"))
		assert.Equal(u, outcome{0, "a,b=c dummy-secret /w user\n", ""},
			run("-e", "A=a,b=c", "-e", "ONLY_ON_THE_HOST", "-w", "/w", "-u", "user", "sh",
				"-c", "echo $A $ONLY_ON_THE_HOST $PWD $(id -un)"))

		assert.Equal(u, outcome{124, "", "sandbox: timed out after 200ms\n"}, run("--timeout=200ms", "sleep", "1000"))
		assert.Equal(u, 126, run("/etc/passwd").status)
		assert.Equal(u, 127, run("no-such-cmd").status)
		assert.Equal(u, 128+15, run("sh", "-c", "kill $$").status)
		starved := run("--memory=256MiB", "--cpus=1", "sh", "-c", `nproc; python3 -c 'x=b"a"*(1<<30)' 2>/dev/null`)
		assert.Equal(u, []any{137, "1\n"}, []any{starved.status, starved.stdout})
		assert.Contains(u, starved.stderr, "out of memory")
	})
}

func TestAFailureNamesItsCauseAndRemedy(t *testing.T) {
	u := newUser(t)
	for want, args := range map[string]string{
		"no command":                         "",
		"choose from container":              "--isolation=docker true",
		"such as 512MiB":                     "--memory=lots true",
		"choose from wasm":                   "--provider=other true",
		"add container to":                   "--provider=runc --isolation=user-kernel true",
		"does not exist; check":              "--image=oci:missing true",
		"use HOSTPORT:PORT":                  "-p 80 true",
		"use HOST:/GUEST":                    "--bind=.:/w:rx true",
		"give its value as UNSET=":           "-e UNSET true",
		"a number needs no entry":            "-u stranger true",
		"name a .wasm file as":               "--provider=wasm true",
		`entry 2: unknown key "kubeconfig"`:  "--kubernetes agentImage=a,kubeconfig=b true",
		"not kubernetes: there are no cred":  "--kubernetes agentImage=a --provider kubernetes true",
		"the cluster's agentImage is not":    "--kubernetes runtimeClass=gvisor,isolation=user-kernel true",
		"not gvisor: the engine cannot atta": "--gpus 1 true",
		"missing.yaml: no such file":         "-f missing.yaml true",
		"limit of 256 bytes is not be":       "--memory=256 true",
	} {
		got := u.run(append([]string{"run"}, strings.Fields(args)...)...)
		assert.Equal(t, 125, got.status, args)
		assert.Contains(t, got.stderr, want)
	}

	u.env = append(u.env, "PATH="+bin)
	first, rest, _ := strings.Cut(u.run("run", "true").stderr, "\n")
	assert.Contains(t, first, "no engine is ready; first run `sandbox install gvisor`")
	assert.Contains(t, rest, "not gvisor: runsc is not installed")
	doctor := u.run("doctor")
	assert.Contains(t, doctor.stdout, "because: runc is not installed\n    remedy: run `apt install runc`")
	assert.Contains(t, doctor.stdout, "\nNo Linux program can run. First run `sandbox install gvisor`")
	assert.Equal(t, 1, doctor.status)
	assert.Equal(t, 1, u.run("doctor", "--json").status)

	u.env = append(u.env, "PATH="+bin+":"+filepath.Dir(testenv.Tool(t, "runc")))
	doctor = u.run("doctor")
	assert.Contains(t, doctor.stdout, "\nLinux programs can run, but only with `--isolation container`, on runc.")
	assert.Zero(t, doctor.status)
}

func TestDoctor(t *testing.T) {
	var statuses []sandbox.ProviderStatus
	require.NoError(t, json.Unmarshal([]byte(newUser(t).run("doctor", "--json").stdout), &statuses))
	declared := map[string][]sandbox.Feature{}
	for _, status := range statuses {
		declared[status.Provider] = status.Capabilities.Features
	}
	for _, name := range []string{"wasm", "gvisor", "runc"} {
		assert.ElementsMatch(t, testenv.RequiredFeatures[name], declared[name], name)
	}
}

func TestASpecFileAndJSON(t *testing.T) {
	u, dir := newUser(t), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "spec.yaml"),
		[]byte("isolation: container\nenv: {A: file, B: file}\nlimits: {memory: 64M}\nbinds: [{host: ., guest: /in}]"),
		0o644))
	got := u.run("run", "-f", filepath.Join(dir, "spec.yaml"), "-e", "B=flag", "--json", "sh",
		"-c", "echo $A $B /in/*; exit 3")
	assert.Equal(t, 3, got.status)
	var result jsonResult
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &result), got.stderr)
	assert.Equal(t, "file flag /in/spec.yaml\n", result.Stdout)
	assert.Equal(t, "runc", result.Sandbox.Provider)
	assert.EqualValues(t, 64<<20, result.Sandbox.Limits.Memory)
}

func TestSignalsAndPorts(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(u, err)
		address := free.Addr().String()
		require.NoError(u, free.Close())

		const server = `import http.server as h; s = h.HTTPServer(("localhost", 80), h.SimpleHTTPRequestHandler); print(flush=True); s.serve_forever()`
		cmd := u.start("run", provider, "-p", address+":80", "python3", "-c", server)
		response, err := (&http.Client{Timeout: time.Minute}).Get("http://" + address + "/etc/hostname")
		require.NoError(u, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(u, err)
		assert.Equal(u, "sandbox\n", string(body))

		require.NoError(u, cmd.Process.Signal(syscall.SIGTERM))
		assert.Equal(u, 128+15, statusOf(cmd))
	})
}

func TestDebianFromARegistry(t *testing.T) {
	u := newUser(t)
	rootfs, err := os.ReadFile(testenv.Image(t, "debian.tar"))
	require.NoError(t, err)
	layout := imagetest.NewLayout(t)
	manifest := layout.Add(imagetest.Image{Layers: [][]byte{rootfs}, MediaType: ocispec.MediaTypeImageLayerGzip})
	image := imagetest.StartRegistry(t, false).Push(layout, manifest, "debian", "tools")

	const script = `set -e
		python3 -c 'print(6*7)'
		node -e 'console.log(6*7)'
		git init -q . && echo 1 >file && ln -s . dir && ln -s nowhere dangling && git add .
		git -c user.name=test -c user.email=test@example.test commit -qm one
		git status --porcelain && git rev-list --count HEAD
		useradd -m someone && stat -c %U /home/someone`
	for _, provider := range []string{"gvisor", "runc"} {
		assert.Equal(t, outcome{0, "42\n42\n1\nsomeone\n", ""},
			u.run("run", "--provider", provider, "--image", image, "-w", "/repo", "sh", "-c", script))
	}
}
