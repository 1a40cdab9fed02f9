package sshbroker

import (
	"bufio"
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ssh"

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

func FuzzCommand(f *testing.F) {
	f.Add("git-upload-pack '/team/a.git'")
	f.Add("git-lfs-transfer team/a download")
	login := Login{Repositories: []string{"team/*"}, FetchOnly: true}
	f.Fuzz(func(t *testing.T, command string) {
		if call, isGit := parseGit(command); isGit && login.allows(call) {
			assert.Regexp(t, `^git-(upload-pack|upload-archive|lfs-transfer) '/?team/[\w.@+~/-]+'( download)?$`, call.command)
			assert.NotRegexp(t, `/\.\.[/']`, call.command)
		}
	})
}
