package sshbroker

import (
	"bufio"
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
)

// A fixture is a real sshd behind a gateway.
type fixture struct {
	*testing.T
	*brokertest.Server
}

// connect logs in through a gateway that has one broker.
func (f fixture) connect(user, options string, source egress.Source) (*ssh.Client, error) {
	if !strings.Contains(options, "known-hosts") {
		options += "&known-hosts=" + f.Dir + "/known_hosts"
	}
	login, err := Parse("ssh://git@git.test?" + options)
	require.NoError(f, err)
	gateway, err := egress.New(egress.Policy{
		Allow: []string{"git.test:22"}, Routes: []egress.Route{f.Route},
		Brokers: []egress.Broker{{Name: "KEY", Source: source, Protocol: login}},
	}, egress.Options{})
	require.NoError(f, err)
	f.Cleanup(func() { gateway.Close() })
	conn, err := gateway.DialContext(f.Context(), "tcp", "git.test:22")
	require.NoError(f, err)
	client, channels, requests, err := ssh.NewClientConn(conn, "git.test:22",
		&ssh.ClientConfig{User: user, HostKeyCallback: ssh.InsecureIgnoreHostKey()})
	if err != nil {
		return nil, err
	}
	return ssh.NewClient(client, channels, requests), nil
}

func (f fixture) run(options string, source egress.Source, command string) string {
	client, err := f.connect("git", options, source)
	require.NoError(f, err)
	session, err := client.NewSession()
	require.NoError(f, err)
	require.NoError(f, session.Setenv("GIT_CONFIG_PARAMETERS", "malformed"))
	session.Stdin = strings.NewReader("0000")
	output, err := session.CombinedOutput(command)
	if err != nil {
		return string(output) + err.Error()
	}
	return string(output)
}

func (f fixture) sh(script string) {
	cmd := exec.CommandContext(f.Context(), "sh", "-ec", script)
	cmd.Dir = f.Dir
	output, err := cmd.CombinedOutput()
	require.NoError(f, err, "%s", output)
}

func TestWhatIsRefusedNeverReachesTheServer(t *testing.T) {
	f := fixture{t, brokertest.SSHD(t)}
	key := egress.File(f.Dir + "/user")
	for command, want := range map[string]string{
		"git-upload-pack 'two.git'":             `no broker may fetch from "two"`,
		"git-receive-pack 'one.git'":            `no broker may push to "one"`,
		"git-lfs-transfer one.git upload":       `no broker may push`,
		"git-upload-pack 'one.git/../two.git'":  "only git's commands",
		"git-upload-pack 'one.git'; id":         "only git's commands",
		"git-upload-pack '--help'":              "only git's commands",
		"git-lfs-authenticate one.git download": "only git's commands",
		"id":                                    "only git's commands",
	} {
		assert.Regexp(t, want+`(?s:.*)status 255`, f.run("repo=one&fetch-only", key, command))
	}
	_, err := f.connect("root", "", key)
	require.Error(t, err)
	client, err := f.connect("git", "shell", key)
	require.NoError(t, err)
	_, err = client.Dial("tcp", f.Address)
	require.ErrorContains(t, err, "no broker may forward")
	_, err = client.Listen("tcp", "127.0.0.1:0")
	require.Error(t, err)
	assert.Contains(t, f.run("known-hosts=/dev/null", key, "git-upload-pack one"), "git.test is not in the host's known_hosts")
	assert.NoFileExists(t, f.Dir+"/log")

	f.sh(`echo "git.test $(cat user.pub)" >wrong`)
	assert.Contains(t, f.run("known-hosts="+f.Dir+"/wrong", key, "git-upload-pack one"), "is not the one in the host's known_hosts")
	assert.NotContains(t, f.Read(t, "log"), "publickey")
}

func TestWhatIsAllowed(t *testing.T) {
	f := fixture{t, brokertest.SSHD(t)}
	agent := exec.CommandContext(t.Context(), "ssh-agent", "-D", "-a", f.Dir+"/agent")
	said, err := agent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, agent.Start())
	t.Cleanup(func() { _ = agent.Wait() })
	_, _ = bufio.NewReader(said).ReadString('\n')
	t.Setenv("SSH_AUTH_SOCK", f.Dir+"/agent")
	f.sh("ssh-add -q user; ssh-keygen -qH -f known_hosts; sed 's/$/\r/' user >saved-on-windows")

	for _, source := range []egress.Source{
		nil, egress.Env("SSH_AUTH_SOCK"), egress.File(f.Dir + "/saved-on-windows"), brokertest.Fixed(f.Dir + "/user"),
	} {
		assert.Contains(t, f.run("repo=/one.git&fetch-only", source, "git-upload-pack 'one.git'"), "refs/heads/main")
	}
	assert.Regexp(t, `^0000malformed\n.*status 3$`, f.run("shell", nil, "cat; echo $GIT_CONFIG_PARAMETERS; exit 3"))

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	client, err := f.connect("git", "forward", nil)
	require.NoError(t, err)
	near, err := client.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	far, err := listener.Accept()
	require.NoError(t, err)
	_, _ = far.Write([]byte("hello"))
	far.Close()
	got, _ := io.ReadAll(near)
	assert.Equal(t, "hello", string(got))

	f.sh("ssh-keygen -qp -N dummy-phrase -f user")
	assert.Contains(t, f.run("", egress.File(f.Dir+"/user"), "git-upload-pack one"), "has a passphrase")
}

func TestKnownHostsAsPeopleHaveThem(t *testing.T) {
	route, key, file := brokertest.MockSSH(t)
	saved, err := os.ReadFile(file)
	require.NoError(t, err)
	line := string(saved)
	_, public, _ := strings.Cut(line, " ")
	f := fixture{t, &brokertest.Server{Route: route}}
	const accepted, unknown, other = "git-upload-pack 'one'", "is not in the host's", "is not the one"
	for _, c := range [][2]string{
		{"# mine\r\n\r\n  " + line + " a comment\r\n", accepted},
		{"\ufeff" + line, accepted},
		{"\ufeff# mine\n" + line, accepted},
		{"old.test 1024 35 1234\nnew.test ssh-future AAAA\ncut.test ssh-ed25519 AAAAC3\n@later a b c\n|1|x\n" + line, accepted},
		{strings.Repeat("x", 100_000) + "\n" + line, accepted},
		{knownhosts.HashHostname("git.test") + " " + public, accepted},
		{"a.test,GIT.Test\t" + public, accepted},
		{"g?t.* " + public, accepted},
		{knownhosts.Normalize(route.Address) + " " + public, accepted},
		{"* " + public, accepted},
		{"*,!git.test,!*127.* " + public, unknown},
		{"[git.test]:2222 " + public, unknown},
		{"gitxtest " + public, unknown},
		{"#" + line, unknown},
		{"@later " + line, unknown},
		{"@cert-authority " + line, other},
		{line + "\n@revoked * " + public, "is revoked"},
		{"\ufeff@revoked * " + public + " lost in May\n" + line, "is revoked"},
	} {
		require.NoError(t, os.WriteFile(file, []byte(c[0]), 0o600))
		client, err := f.connect("git", "known-hosts="+file, brokertest.Fixed(key))
		require.NoError(t, err)
		session, err := client.NewSession()
		require.NoError(t, err)
		output, _ := session.CombinedOutput("git-upload-pack one")
		assert.Contains(t, string(output), c[1], "%.200q", c[0])
	}
}

func TestAServerWithACertificate(t *testing.T) {
	f := fixture{t, brokertest.SSHD(t)}
	f.sh(`ssh-keygen -q -t rsa -b 2048 -N '' -f authority; echo "@cert-authority *.test $(cat authority.pub)" >known_hosts`)
	fetch := func() string { return f.run("", egress.File(f.Dir+"/user"), "git-upload-pack one") }
	f.sh("ssh-keygen -q -s authority -h -I host -n other.test host.pub")
	assert.Contains(t, fetch(), "is not the one")
	f.sh("ssh-keygen -q -s authority -h -I host -n git.test host.pub")
	assert.Contains(t, fetch(), "refs/heads/main")
	for _, name := range []string{"host", "authority"} {
		f.sh(`sed -i 2d known_hosts; echo "@revoked * $(cat ` + name + `.pub)" >>known_hosts`)
		assert.Contains(t, fetch(), "is revoked", name)
	}
}

// A deafChannel is that of a guest which grants no window. As in package ssh, a write then waits for the end of the
// connection, which is not noticed while a request is unread.
type deafChannel struct {
	ssh.NewChannel
	ssh.Channel
	requests chan *ssh.Request
	ended    chan struct{}
}

func (c deafChannel) Accept() (ssh.Channel, <-chan *ssh.Request, error) { return c, c.requests, nil }
func (c deafChannel) Stderr() io.ReadWriter                             { return c }
func (deafChannel) SendRequest(string, bool, []byte) (bool, error)      { return false, io.EOF }
func (deafChannel) Close() error                                        { return nil }

func (c deafChannel) Write([]byte) (int, error) {
	<-c.ended
	return 0, io.EOF
}

func TestRequestsAreReadWhileAnErrorWaits(t *testing.T) {
	channel := deafChannel{requests: make(chan *ssh.Request), ended: make(chan struct{})}
	hook := egress.ConnHandlerFunc(func(ctx context.Context, c *egress.Conn) error {
		_, err := c.Write(nil) // which accepts the connection
		(&guest{conn: c, counted: &backlogConn{}}).serveSession(ctx, channel)
		return err
	})
	gateway, err := egress.New(egress.Policy{
		Allow: []string{"git.test:22"}, Routes: []egress.Route{{Host: "git.test:22", Conn: hook}},
	}, egress.Options{})
	require.NoError(t, err)
	defer gateway.Close()
	defer close(channel.ended)
	defer close(channel.requests)
	_, err = gateway.DialContext(t.Context(), "tcp", "git.test:22")
	require.NoError(t, err)
	for _, kind := range slices.Concat([]string{"shell"}, slices.Repeat([]string{"signal"}, 100)) {
		select {
		case channel.requests <- &ssh.Request{Type: kind}:
		case <-time.After(5 * time.Second):
			t.Fatal("a request is unread")
		}
	}
}

func TestNamesOfRepositories(t *testing.T) {
	for path, isPlain := range map[string]bool{
		"v3/org/My%20Project/app": true, "équipe/app.git": true, "team/%2e%2e/app": false, "team/..%20/app": false,
	} {
		_, isGit := parseGit("git-upload-pack '" + path + "'")
		assert.Equal(t, isPlain, isGit, path)
	}
}

func FuzzCommand(f *testing.F) {
	f.Add("git-upload-pack '/team/a.git'")
	f.Add("git-lfs-transfer team/a download")
	login := Login{Repositories: []string{"team/*"}, FetchOnly: true}
	f.Fuzz(func(t *testing.T, command string) {
		if call, isGit := parseGit(command); isGit && login.allows(call) {
			assert.Regexp(t, `^git-(upload-pack|upload-archive|lfs-transfer) '/?team/([\pL\w.@+~/-]|%20)+'( download)?$`, call.command)
			assert.NotRegexp(t, `/\.\.[/']`, call.command)
		}
	})
}
