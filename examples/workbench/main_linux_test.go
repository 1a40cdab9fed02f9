package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// A deployment is what each version of the service is told.
type deployment struct{ StateDir, Image string }

const deploymentVariable = "WORKBENCH_TEST_DEPLOYMENT"

// runVersion is what a version of the service runs. All versions share the socket on descriptor 3.
func runVersion(t *testing.T, text string) {
	var d deployment
	require.NoError(t, json.Unmarshal([]byte(text), &d))
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	require.NoError(t, err)
	syscall.CloseOnExec(3)
	log.SetOutput(io.Discard) // requests fail at each change of version
	require.NoError(t, serve(listener, d.config(t), sandbox.Spec{
		Image: d.Image, Persistence: sandbox.Filesystem, Outlive: 5 * time.Minute, Limits: sandbox.Limits{Memory: 128 << 20},
	}))
}

func (d deployment) config(t *testing.T) sandbox.Config {
	cfg := exampletest.Config(t)
	cfg.StateDir, cfg.Budget.Overcommit = d.StateDir, 1000
	return cfg
}

// A user keeps following two commands, as a browser would.
type user struct {
	*testing.T
	name, site string

	mu      sync.Mutex
	printed map[string][]byte
}

func (u *user) request(ctx context.Context, method, path, body, host string) (*http.Response, error) {
	r, err := http.NewRequestWithContext(ctx, method, u.site+path, strings.NewReader(body))
	require.NoError(u, err)
	r.Host, r.Close = cmp.Or(host, r.Host), true
	response, err := http.DefaultClient.Do(r)
	if err == nil && response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, errors.New(response.Status)
	}
	return response, err
}

// insist repeats a request until it succeeds, and returns the answer.
func (u *user) insist(method, path, body, host string) (answer []byte) {
	require.EventuallyWithT(u, func(c *assert.CollectT) {
		response, err := u.request(u.Context(), method, path, body, host)
		require.NoError(c, err)
		defer response.Body.Close()
		answer, err = io.ReadAll(response.Body)
		require.NoError(c, err)
	}, 5*time.Minute, 20*time.Millisecond)
	return answer
}

func (u *user) command(label string) string { return "/users/" + u.name + "/commands/" + label }

func (u *user) output(label string) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return string(u.printed[label])
}

func (u *user) follow(ctx context.Context, label string) {
	buf := make([]byte, 4096)
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		path := fmt.Sprint(u.command(label), "/output?offset=", len(u.output(label)))
		response, err := u.request(ctx, http.MethodGet, path, "", "")
		if err != nil {
			continue
		}
		for n := 0; err == nil; {
			n, err = response.Body.Read(buf)
			u.mu.Lock()
			u.printed[label] = append(u.printed[label], buf[:n]...)
			u.mu.Unlock()
		}
		response.Body.Close()
	}
}

func (u *user) begin() {
	u.insist(http.MethodPut, "/users/"+u.name, "", "")
	for label, script := range map[string]string{
		"shell":  "exec sh",
		"server": "mkdir /www; echo " + u.name + " $RANDOM >/www/index.html; exec httpd -f -p 3000 -h /www",
		"stream": "while :; do echo $((count += 1)); read -t 0.1; done",
	} {
		args, _ := json.Marshal([]string{"sh", "-c", script})
		u.insist(http.MethodPut, u.command(label), string(args), "")
	}
	u.insist(http.MethodPost, u.command("shell")+"/input", "kept=since-the-start\n", "")
}

// work needs each of the user's three commands to be the one that began.
func (u *user) work(round int) {
	counted := len(u.output("stream"))
	u.insist(http.MethodPost, u.command("shell")+"/input", fmt.Sprintf("echo $kept %d.\n", round), "")
	assert.Contains(u, string(u.insist(http.MethodGet, "/", "", u.name+".localhost")), u.name+" ")
	require.Eventually(u, func() bool {
		return strings.Contains(u.output("shell"), fmt.Sprintf("since-the-start %d.", round)) && len(u.output("stream")) > counted
	}, 5*time.Minute, 10*time.Millisecond, "%s in round %d", u.name, round)
}

func TestOnTheTaggedEngine(t *testing.T) {
	if text := os.Getenv(deploymentVariable); text != "" {
		runVersion(t, text)
		return
	}
	userCount, rounds := 2, 2
	if testenv.Full() {
		userCount, rounds = 20, 50
	}
	testenv.NeedRoot(t)
	d := deployment{testenv.TempDir(t), exampletest.Image(t)}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	copied, err := listener.File()
	require.NoError(t, err)
	defer copied.Close()
	// To pass on copied itself would make the socket block for a moment, and a version that is in accept then cannot end.
	descriptor, err := unix.FcntlInt(copied.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	require.NoError(t, err)
	require.NoError(t, unix.SetNonblock(descriptor, true))
	socket := os.NewFile(uintptr(descriptor), "listener")
	defer socket.Close()
	told, _ := json.Marshal(d)
	launch := func() *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), deploymentVariable+"="+string(told), "TMPDIR="+d.StateDir+"-tmp")
		cmd.ExtraFiles, cmd.Stderr = []*os.File{socket}, os.Stderr
		require.NoError(t, cmd.Start())
		return cmd
	}
	require.NoError(t, os.Mkdir(d.StateDir+"-tmp", 0o700)) // a version that is killed cannot clear up
	defer os.RemoveAll(d.StateDir + "-tmp")
	version := launch()
	var users []*user
	defer func() {
		_ = version.Process.Kill()
		_ = version.Wait()
		checkAndEnd(t, d, users)
	}()

	following, stopFollowing := context.WithCancel(t.Context())
	var followers sync.WaitGroup
	defer followers.Wait()
	defer stopFollowing()
	for i := range userCount {
		u := &user{T: t, name: fmt.Sprint("user", i), site: "http://" + listener.Addr().String(), printed: map[string][]byte{}}
		users = append(users, u)
		u.begin()
		followers.Go(func() { u.follow(following, "shell") })
		followers.Go(func() { u.follow(following, "stream") })
	}
	round := 0
	allWork := func() {
		round++
		for _, u := range users {
			u.work(round)
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range rounds {
		next := launch()
		require.NoError(t, version.Process.Signal(syscall.SIGTERM))
		require.NoError(t, version.Wait())
		version = next
		allWork()

		// The second kill comes at any time in the adoptions.
		for _, after := range []time.Duration{0, time.Duration(random.Int64N(int64(userCount*40)) * 1e6)} {
			time.Sleep(after)
			require.NoError(t, version.Process.Kill())
			_ = version.Wait()
			version = launch()
		}
		allWork()
	}
}

// checkAndEnd checks each user's stream, commands and log, and closes the sandboxes.
func checkAndEnd(t *testing.T, d deployment, users []*user) {
	m, err := sandbox.Open(t.Context(), d.config(t))
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Close()) }()
	logs, err := m.Audit()
	require.NoError(t, err)
	keys, err := audit.ParseKeys(logs.PublicKey())
	require.NoError(t, err)
	for _, u := range users {
		stream := u.output("stream")
		var want strings.Builder
		for n := 1; want.Len() < len(stream); n++ {
			fmt.Fprintf(&want, "%d\r\n", n)
		}
		assert.True(t, strings.HasPrefix(want.String(), stream), "the %d bytes of %s have a gap", len(stream), u.name)

		sb, err := m.Resume(t.Context(), u.name, sandbox.Spec{})
		if !assert.NoError(t, err) {
			continue
		}
		commands, err := sb.Processes(t.Context())
		assert.NoError(t, err)
		running := slices.DeleteFunc(commands, func(p sandbox.ProcessInfo) bool { return p.Exit != nil || p.ID > 3 })
		assert.Len(t, running, 3, "the first three commands still run")
		assert.NoError(t, sb.Close())

		var bundle bytes.Buffer
		assert.NoError(t, logs.Export(t.Context(), sb.Info().Log, &bundle))
		adoptions := strings.Count(bundle.String(), `"op":"adopt"`)
		_, err = audit.Verify(&bundle, audit.Trust{Keys: keys})
		assert.NoError(t, err)
		t.Logf("%s: %d bytes of output, %d adoptions", u.name, len(stream), adoptions)
	}
}
