package remote_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/sshtest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/remote"
	"github.com/sandbox/sandbox/runc"
	"github.com/sandbox/sandbox/snapshot"
)

func TestAFarSideThatCannotBeUsedIsNamedAtOnce(t *testing.T) {
	script := func(text string) []string { return []string{"sh", "-c", text, "sh"} }
	for want, command := range map[string][]string{
		`via "no-such-program box".*not found`:     {"no-such-program", "box"},
		`status 255: ssh: Could not resolve`:       script("echo ssh: Could not resolve hostname >&2; exit 255"),
		"`sandbox` is not on the PATH.*install it": script(`PATH=/nowhere "$@"`),
		"of an earlier release":                    script(`echo 'sandbox: unknown command "remote" for "sandbox"' >&2; exit 125`),
		`speaks protocol "7", and this one 1`:      script("echo sandbox-remote protocol 7; cat"),
		"gives it a terminal.*leave out -t":        script(`printf 'sandbox-remote protocol 1\r\n'; cat`),
		"printed 1024 KiB, and no greeting":        script("yes"),
		`"Last login" came in the middle`:          script("echo sandbox-remote protocol 1; echo Last login; cat"),
		`status 0: it gave no reason`:              {"true"},
		`cannot be used: no room\\x1b`:             script(`echo sandbox-remote protocol 1; printf '%s\n' '{"refusal": "no room\u001b"}'; cat`),
		"needs a Command":                          nil,
	} {
		m := open(t, remote.Options{Command: command}, sandbox.Config{})
		_, err := m.Create(t.Context(), sandbox.Spec{Isolation: sandbox.Container, Image: "host"})
		require.ErrorIs(t, err, sandbox.ErrNoProvider)
		assert.Regexp(t, want, err.Error())
	}
}

func TestTheVariableIsSplitAsAShellWould(t *testing.T) {
	t.Setenv(remote.Variable, " ")
	assert.Nil(t, remote.FromEnvironment())

	t.Setenv(remote.Variable, `sh -c 'echo "[$0] [$1] [$2]" >&2' "two words"`)
	_, err := remote.FromEnvironment()[0].Probe(t.Context(), provider.Dirs{})
	assert.ErrorContains(t, err, "[two words] [sandbox] [remote]")

	t.Setenv(remote.Variable, `ssh 'box`)
	_, err = remote.FromEnvironment()[0].Probe(t.Context(), provider.Dirs{})
	assert.ErrorContains(t, err, remote.Variable)
}

func TestOnOneMachine(t *testing.T) {
	machine := startMachine(t, sshtest.Options{})
	for name, test := range map[string]func(*testing.T, *sshtest.Machine){
		"AnOutageCostsNoProcessAndNoOutput":    outage,
		"ALongOneCostsNoFile":                  longOutage,
		"ASecondCopySendsOnlyWhatChanged":      secondCopy,
		"TheFarSideNeverHasASecret":            noSecretAfar,
		"ImagesOnThisMachinesDiskAreSentThere": localImages,
	} {
		t.Run(name, func(t *testing.T) { test(t, machine) })
	}
}

func outage(t *testing.T, machine *sshtest.Machine) {
	sb := create(t, open(t, remote.Options{Command: machine.Command}, sandbox.Config{}), sandbox.Spec{})
	var printed bytes.Buffer
	counter := shell("seq 100000; read go; seq 100001 900000; read go; seq 900001 1000000")
	counter.OpenStdin, counter.Stdout = true, &printed
	p, err := sb.Start(t.Context(), counter)
	require.NoError(t, err)
	before := machine.Cuts.Load()
	for range 2 {
		require.NoError(t, p.Input(t.Context(), []byte("\n")))
		machine.SetDown(true)
		time.AfterFunc(300*time.Millisecond, func() { machine.SetDown(false) })
		assert.Equal(t, "waited", output(t, sb, "echo waited"))
	}
	result, err := p.Wait(t.Context())
	require.NoError(t, err)
	assert.Zero(t, result.ExitCode)
	assert.GreaterOrEqual(t, machine.Cuts.Load(), before+2)
	want, err := exec.CommandContext(t.Context(), "seq", "1000000").Output()
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, printed.Bytes()), "%d bytes came of %d", printed.Len(), len(want))
}

func longOutage(t *testing.T, machine *sshtest.Machine) {
	cfg := sandbox.Config{StateDir: testenv.TempDir(t)}
	m := open(t, remote.Options{Command: machine.Command, Patience: 10 * time.Second}, cfg)
	sb := create(t, m, sandbox.Spec{
		Name: "work", Persistence: sandbox.Filesystem, Mounts: []sandbox.Mount{{Path: "/v", Volume: "v"}},
	})
	output(t, sb, "echo root >/root/file; echo volume >/v/file")
	machine.SetDown(true)
	defer machine.SetDown(false)
	assert.Eventually(t, func() bool { return testenv.ProcessesOf(sb.Info().ID) == nil }, 2*time.Minute, time.Second,
		"the far side stops the sandbox by itself")
	<-sb.Done()
	assert.ErrorIs(t, sb.Err(), sandbox.ErrDead)
	assert.ErrorContains(t, sb.Close(), "no connection for")
	machine.SetDown(false)

	cfg.Providers = []provider.Provider{runc.New(runc.Options{})}
	local, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer local.Close()
	_, err = local.Resume(t.Context(), "work", sandbox.Spec{})
	require.ErrorIs(t, err, sandbox.ErrInUse, "this machine's runc does not have the files")
	assert.ErrorContains(t, err, `via "nsenter`)

	sb, err = m.Resume(t.Context(), "work", sandbox.Spec{})
	require.NoError(t, err)
	assert.Empty(t, sb.Info().Losses)
	assert.Equal(t, "root\nvolume", output(t, sb, "cat /root/file /v/file"))
}

func secondCopy(t *testing.T, machine *sshtest.Machine) {
	const files, size = 32, 512 << 10
	project := t.TempDir()
	random := rand.NewChaCha8([32]byte{})
	write := func(n int) {
		data := make([]byte, size+n)
		_, _ = random.Read(data)
		require.NoError(t, os.WriteFile(filepath.Join(project, fmt.Sprint(n)), data, 0o644))
	}
	m := open(t, remote.Options{Command: machine.Command}, sandbox.Config{})
	store, err := m.Snapshots()
	require.NoError(t, err)
	for name, copyIn := range map[string]func(sandbox.Sandbox) error{
		"CopyIn": func(sb sandbox.Sandbox) error { return sb.Files().CopyIn(t.Context(), project, "/project") },
		"Mount": func(sb sandbox.Sandbox) error {
			id, err := store.Save(t.Context(), project, snapshot.SaveOptions{})
			require.NoError(t, err)
			return sb.Mount(t.Context(), sandbox.Mount{Snapshot: id, Path: "/project"})
		},
	} {
		bytesSent := func() int64 {
			sb := create(t, m, sandbox.Spec{})
			defer sb.Close()
			before := machine.Sent.Load()
			require.NoError(t, copyIn(sb))
			sent := machine.Sent.Load() - before
			want, err := exec.CommandContext(t.Context(), "sh", "-c", `cd "$0"; cat $(seq 0 31) | cksum`, project).Output()
			require.NoError(t, err)
			assert.Equal(t, strings.TrimSpace(string(want)), output(t, sb, "cd /project; cat $(seq 0 31) | cksum"))
			return sent
		}
		for n := range files {
			write(n)
		}
		assert.Greater(t, bytesSent(), int64(files*size), name)
		assert.Less(t, bytesSent(), int64(size/8), name)
		write(files / 2)
		assert.Less(t, bytesSent(), int64(4*size), name)
	}
}

func noSecretAfar(t *testing.T, machine *sshtest.Machine) {
	// The two values are made here, so that the far side's binary, which is this one, does not have them.
	secret, canary := fmt.Sprint("dummy-secret-", os.Getpid()), fmt.Sprint("canary-", os.Getpid())
	var got atomic.Value
	mock := webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		got.Store(r.Header.Get("Authorization"))
		fmt.Fprint(w, canary, " ", r.Header.Get("Authorization"))
	}), "api.test")
	source := egress.Func(func(context.Context) (string, error) { return secret, nil })
	policy := egress.Policy{
		Allow: []string{"api.test"}, Routes: mock.Routes(),
		Secrets: []egress.Secret{{Name: "KEY", For: []string{"api.test"}, Source: source}},
	}
	m := open(t, remote.Options{Command: machine.Command}, sandbox.Config{})
	sb := create(t, m, sandbox.Spec{Name: "keyed", Persistence: sandbox.Memory, Egress: policy})
	const request = `curl -sS -H "Authorization: Bearer $KEY" https://api.test | tee /root/answer`
	output(t, sb, request)
	require.NoError(t, sb.Pause(t.Context()))
	sb, err := m.Resume(t.Context(), "keyed", sandbox.Spec{Egress: policy})
	require.NoError(t, err)
	assert.Contains(t, output(t, sb, request), canary)
	assert.Equal(t, "Bearer "+secret, got.Load())

	onDisk, inMemory := map[string]bool{}, map[string]bool{}
	note := func(found map[string]bool, data []byte) {
		for _, text := range []string{secret, canary} {
			found[text] = found[text] || bytes.Contains(data, []byte(text))
		}
	}
	for _, dir := range []string{machine.StateDir, machine.MemoryDir} {
		require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				eachPartOf(path, func(data []byte) { note(onDisk, data) })
			}
			return nil
		}))
	}
	for _, pid := range machine.Processes() {
		eachMappingOf(pid, func(data []byte) { note(inMemory, data) })
	}
	want := map[string]bool{secret: false, canary: true} // the canary shows that the search can find what is there
	assert.Equal(t, want, onDisk)
	assert.Equal(t, want, inMemory)
}

// eachPartOf visits each range of a file that is not a hole.
func eachPartOf(path string, visit func([]byte)) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err != nil {
			return
		}
		end, _ = file.Seek(start, unix.SEEK_HOLE)
		data := make([]byte, end-start)
		n, _ := file.ReadAt(data, start)
		visit(data[:n])
	}
}

// eachMappingOf visits each writable range of a process's memory.
func eachMappingOf(pid int, visit func([]byte)) {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return
	}
	defer memory.Close()
	for line := range strings.Lines(testenv.ReadProc(pid, "maps")) {
		var start, end int64
		var rights string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &rights); err == nil && strings.HasPrefix(rights, "rw") {
			data := make([]byte, end-start)
			n, _ := memory.ReadAt(data, start)
			visit(data[:n])
		}
	}
}

func localImages(t *testing.T, machine *sshtest.Machine) {
	m := open(t, remote.Options{Command: machine.Command}, sandbox.Config{})
	read := func(image string) string {
		sb := create(t, m, sandbox.Spec{Image: image})
		defer sb.Close()
		data, err := sb.Files().ReadFile(t.Context(), "/file")
		require.NoError(t, err)
		return string(data)
	}
	dir := t.TempDir()
	for _, text := range []string{"first", "later"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o644))
		assert.Equal(t, text, read("dir:"+dir))
		assert.Equal(t, text, read("dir:"+dir))
	}

	layer := imagetest.Tar(t, imagetest.File("file", 0o644, "layered"))
	image := imagetest.Write(t, imagetest.Image{Layers: [][]byte{layer}})
	ref, err := imageref.Parse(image)
	require.NoError(t, err)
	unrelated := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(unrelated)
	blob := filepath.Join(ref.Path, "blobs", "sha256", fmt.Sprintf("%x", sha256.Sum256(unrelated)))
	require.NoError(t, os.WriteFile(blob, unrelated, 0o644))
	before := machine.Sent.Load()
	assert.Equal(t, "layered", read(image))
	assert.Less(t, machine.Sent.Load()-before, int64(1<<20), "a blob of another image stays here")

	_, err = m.Create(t.Context(), sandbox.Spec{Isolation: sandbox.Container, Image: "oci:" + ref.Path + ":other"})
	require.ErrorIs(t, err, sandbox.ErrImageNotFound)
	assert.NotContains(t, err.Error(), machine.StateDir)

	archive := filepath.Join(t.TempDir(), "image.tar")
	config := fmt.Sprintf(`{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`,
		runtime.GOARCH, sha256.Sum256(layer))
	require.NoError(t, os.WriteFile(archive, imagetest.Tar(t,
		imagetest.File("config.json", 0o644, config), imagetest.File("layer.tar", 0o644, string(layer)),
		imagetest.File("manifest.json", 0o644, `[{"Config": "config.json", "Layers": ["layer.tar"]}]`),
	), 0o644))
	assert.Equal(t, "layered", read("docker-archive:"+archive))
}
