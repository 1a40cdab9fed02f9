//go:build linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

const brokeredJob = `
	cd /tmp
	psql -h db.test -U app shop -Atc 'select current_user'
	timeout -s INT 1 psql -h db.test -U app shop -c 'select pg_sleep(1000)' 2>&1 | grep -o 'canceling statement'
	/usr/bin/python3 -c '
import psycopg2
cursor = psycopg2.connect("host=db.test user=app dbname=shop").cursor()
cursor.execute("select %s + 1", [41])
print(*cursor.fetchone())'
	psql -h db.test -U other shop -c 'select 1' 2>&1 | grep -om1 'no broker is for'

	git clone -q git@git.test:one.git; cd one; echo "$0" >>a
	git -c user.name=A -c user.email=a@example.test commit -qam "$0"; git push -q
	git clone git@git.test:two.git 2>&1 | grep -o 'no broker may fetch'
	git clone root@git.test:one.git 2>&1 | grep -o 'no broker is for'

	/usr/bin/python3 -c '
import boto3, sys
s3, size = boto3.client("s3", endpoint_url="https://s3.test"), int(sys.argv[2]) << 20
s3.create_bucket(Bucket=sys.argv[1])
class Zeros:
    left = size
    def read(self, n):
        n = min(n, self.left); self.left -= n
        return bytes(n)
s3.upload_fileobj(Zeros(), sys.argv[1], "large")
print(s3.head_object(Bucket=sys.argv[1], Key="large")["ContentLength"] == size)' "$0" "$1"
	env >/tmp/variables; sleep 1000 >/dev/null 2>&1 &`

func TestRealClientsLogInThroughBrokers(t *testing.T) {
	u, certificate := newUser(t), webtest.NewCertificate(t, "db.test", "s3.test")
	db, git, store := brokertest.Postgres(t, certificate), brokertest.SSHD(t), brokertest.S3(t, certificate)
	authority := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(authority, certificate.Authority, 0o644))
	u.env = append(u.env, "KEY="+git.Read(t, "user"), "AWS_EC2_METADATA_DISABLED=true",
		"AWS_ACCESS_KEY_ID="+brokertest.KeyID, "AWS_SECRET_ACCESS_KEY="+brokertest.SecretKey)
	flags := []string{
		"--image=host", "--persist=memory", "--upstream-ca", authority, "--secret-command=PGPASSWORD=echo " + brokertest.Password,
		"--broker=PGPASSWORD@postgres://app@db.test/shop", "--broker=AWS@aws://s3.test",
		"--broker=KEY@ssh://git@git.test/one.git?known-hosts=" + git.Dir + "/known_hosts",
	}
	for _, s := range []*brokertest.Server{db, git, store} {
		flags = append(flags, "--allow", s.Route.Host, "--route", s.Route.Host+"="+s.Address)
	}
	mebibytes := "20"
	if testenv.Full() {
		mebibytes = "1024"
	}
	keyLine := strings.Split(git.Read(t, "user"), "\n")[3]
	for _, engine := range []string{"runc", "gvisor"} {
		bundle := filepath.Join(t.TempDir(), "bundle")
		run := append([]string{"run", "--provider", engine, "--name", engine, "--audit-bundle", bundle}, flags...)
		assert.Equal(t, "app\ncanceling statement\n42\nno broker is for\nno broker may fetch\nno broker is for\nTrue",
			u.succeed(append(run, "sh", "-ec", brokeredJob, engine, mebibytes)...))
		record, err := os.ReadFile(bundle)
		require.NoError(t, err)
		for _, want := range []string{"git-receive-pack 'one.git'", "app/shop", "KEY@ssh://git@git.test:22", "broker-refused"} {
			assert.Contains(t, string(record), want)
		}
		assert.NotContains(t, u.run("audit", "allowlist", bundle).stdout, "PGPASSWORD")
		assert.Equal(t, "1", u.succeed(append(run, "pgrep", "-cx", "sleep")...), "it was paused with its memory")
	}
	assert.Contains(t, runOnHost(t, "git", "-C", git.Dir+"/one.git", "log", "--format=%s"), "gvisor\nrunc\nfirst")
	found, _ := exec.CommandContext(t.Context(), "grep", "-rlF", "-e", brokertest.Password, "-e", brokertest.SecretKey, "-e", keyLine,
		u.stateDir, u.memoryDir).Output()
	assert.Empty(t, string(found))
}

func runOnHost(t *testing.T, program string, args ...string) string {
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func TestAPrivateKeyAsALateSecret(t *testing.T) {
	u, git := newUser(t), brokertest.SSHD(t)
	u.env = append(u.env, "KEY="+git.Read(t, "user"))
	checkout, _ := checkoutWithNotes(t)
	got := u.run("run", "--provider=runc", "--image=host", "--name=n", "--workspace", checkout, "--late-secret-file=KEY", "sh", "-ec",
		`ssh-keygen -yf "$KEY"; cp "$KEY" /tmp/copy; cp "$KEY" key; git add key; git commit -qm key; git rm -q key; git commit -qm undo`)
	assert.Equal(t, git.Read(t, "user.pub"), got.stdout)
	assert.Contains(t, got.stderr, "/tmp/copy", "a copy is left out of the save")
	assert.Contains(t, u.run("changes", "n", "--commits=-").stderr, "can no longer be searched for")
}
