package brokertest

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// A Server is a real server on loopback, which ends with the test.
type Server struct {
	// Address is where it listens, and Dir has its files.
	Address, Dir string
	// Route leads there from its name.
	Route egress.Route
}

// nobody is the user that PostgreSQL runs as, since it refuses root.
const nobody = 65534

func newServer(t testing.TB, host string, certificate webtest.Certificate) *Server {
	testenv.NeedRoot(t)
	listener := listen(t)
	require.NoError(t, listener.Close())
	s := &Server{Address: listener.Addr().String(), Dir: testenv.TempDir(t)}
	s.Route = egress.Route{Host: host, Address: s.Address, RootCAs: certificate.Roots}
	return s
}

func (s *Server) write(t testing.TB, owner int, files map[string]string) {
	for name, text := range files {
		path := filepath.Join(s.Dir, name)
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		require.NoError(t, os.Chown(path, owner, owner))
	}
}

// keepRunning starts cmd, and sends it stop at the end of the test.
func keepRunning(t testing.TB, cmd *exec.Cmd, stop os.Signal) {
	cmd.Cancel = func() error { return cmd.Process.Signal(stop) }
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has ended by then
}

// Postgres starts db.test:5432. The users app and other both have [Password], and the databases are shop and postgres.
// The user plain logs in with that password in the clear.
func Postgres(t testing.TB, certificate webtest.Certificate) *Server {
	s := newServer(t, "db.test:5432", certificate)
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb") // the pattern is valid
	if len(programs) == 0 {
		testenv.Skip(t, "PostgreSQL is not installed; run scripts/setup")
	}
	require.NoError(t, os.Chown(s.Dir, nobody, nobody))
	command := func(name string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), filepath.Join(filepath.Dir(programs[0]), name), args...)
		cmd.Dir, cmd.Env = s.Dir, []string{"PGDATA=" + s.Dir + "/data"}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return cmd
	}
	run(t, command("initdb", "--no-sync", "--username=admin", "--no-locale", "--encoding=UTF8"))
	setUp := command("postgres", "--single", "-F", "postgres")
	setUp.Stdin = strings.NewReader(fmt.Sprintf("create user app password '%s'\ncreate user other password '%[1]s'\n"+
		"create user plain password '%[1]s'\ncreate database shop owner app\n", Password))
	run(t, setUp)
	s.write(t, nobody, map[string]string{
		"data/server.crt": string(certificate.PEM), "data/server.key": string(certificate.KeyPEM),
		"data/pg_hba.conf": "hostssl all plain all password\nhostssl all all all scram-sha-256\n",
	})
	host, port, _ := net.SplitHostPort(s.Address) // it is a listener's
	server := command("postgres", "-F", "-l", "-h", host, "-p", port, "-k", "", "-c", "shared_buffers=8MB")
	keepRunning(t, server, syscall.SIGQUIT)
	require.Eventually(t, func() bool { return command("pg_isready", "-h", host, "-p", port, "-U", "app").Run() == nil },
		time.Minute, 20*time.Millisecond)
	return s
}

func run(t testing.TB, cmd *exec.Cmd) {
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// sshdSetUp makes the keys "host" and "user", known_hosts, and the repositories one.git and two.git.
const sshdSetUp = `
	for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
	ssh-keygen -q -t ecdsa -N '' -f unlisted
	echo "git.test $(cat host.pub)" >known_hosts
	printf 'git:*:0:0::%s:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\n' "$PWD" >passwd
	git init -q -b main work; echo first >work/a; git -C work add a
	git -C work -c user.name=A -c user.email=a@example.test commit -qm first
	for name in one two; do git clone -q --bare work $name.git; done`

// sshdSession serves one connection, in a mount namespace of its own. sshd needs a user and a directory that this
// machine may lack.
const sshdSession = `
	mount -t tmpfs tmpfs /run; mkdir /run/sshd; mount --bind passwd /etc/passwd
	if [ -e host-cert.pub ]; then set -- -c "$PWD/host-cert.pub"; fi
	exec "$0" -i -f /dev/null -E "$PWD/log" -h "$PWD/unlisted" -h "$PWD/host" -o AuthorizedKeysFile="$PWD/user.pub" \
		-o StrictModes=no -o UsePAM=no -o PasswordAuthentication=no -o 'AcceptEnv *' -o LogLevel=VERBOSE "$@"`

// SSHD starts git.test:22, whose user is git. Its directory is that user's home, with the files of sshdSetUp, and
// "log". It shows the certificate "host-cert.pub" if a test has made one.
func SSHD(t testing.TB) *Server {
	s, sshd, listener := newServer(t, "git.test:22", webtest.Certificate{}), testenv.Tool(t, "sshd"), listen(t)
	s.Address, s.Route.Address = listener.Addr().String(), listener.Addr().String()
	setUp := exec.CommandContext(t.Context(), "sh", "-ec", sshdSetUp)
	setUp.Dir = s.Dir
	run(t, setUp)
	serveEach(t, listener, func(conn net.Conn) {
		socket, err := conn.(*net.TCPConn).File()
		if err != nil {
			return
		}
		defer socket.Close()
		session := exec.CommandContext(t.Context(), "sh", "-ec", sshdSession, sshd)
		session.Dir, session.Stdin, session.Stdout = s.Dir, socket, socket
		session.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		_ = session.Run() // its client sees a failure
	})
	return s
}

// Read returns one of the server's files.
func (s *Server) Read(t testing.TB, name string) string {
	text, err := os.ReadFile(filepath.Join(s.Dir, name))
	require.NoError(t, err)
	return string(text)
}

// S3 starts MinIO as s3.test, with [KeyID] and [SecretKey]. It verifies each signature.
func S3(t testing.TB, certificate webtest.Certificate) *Server {
	s := newServer(t, "s3.test", certificate)
	s.write(t, 0, map[string]string{"public.crt": string(certificate.PEM), "private.key": string(certificate.KeyPEM)})
	cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "minio"), "server", "--quiet", "--address", s.Address,
		"--certs-dir", s.Dir, s.Dir+"/data")
	cmd.Env = []string{
		"HOME=" + s.Dir, "MINIO_ROOT_USER=" + KeyID, "MINIO_ROOT_PASSWORD=" + SecretKey,
		"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CI_CD=1",
	}
	keepRunning(t, cmd, syscall.SIGKILL)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: certificate.Roots, ServerName: "s3.test"}}
	defer transport.CloseIdleConnections()
	health := "https://" + s.Address + "/minio/health/cluster"
	require.Eventually(t, func() bool { return isUp(t.Context(), transport, health) }, time.Minute, 50*time.Millisecond)
	return s
}

func isUp(ctx context.Context, transport *http.Transport, url string) bool {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil) // the URL is valid
	response, err := transport.RoundTrip(req)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
