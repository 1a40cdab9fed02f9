package providertest

import (
	"io/fs"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/egress/awsbroker"
	"github.com/sandbox/sandbox/egress/pgbroker"
	"github.com/sandbox/sandbox/egress/sshbroker"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/provider"
)

// The clients of these cases are for Linux, and only a Linux guest has signals.
var brokerCases = []testCase{
	newCase("EachLogsInAndRefusesTheRest", brokersLogIn, provider.Egress, provider.Signals),
	newCase("ALateSecretCanBeAFile", secretAsFile, provider.Signals),
}

// brokersLogIn checks each built-in broker against a server that wants the real credential.
func brokersLogIn(e *env) {
	sshRoute, key, knownHosts := brokertest.MockSSH(e)
	policy := egress.Policy{
		Allow:  []string{"db.test:5432", "git.test:22", "aws.test"},
		Routes: []egress.Route{brokertest.MockPostgres(e), sshRoute, brokertest.MockAWS(e)},
		Brokers: []egress.Broker{
			{Name: "PGPASSWORD", Source: brokertest.Fixed(brokertest.Password), Protocol: pgbroker.Login{
				Host: "db.test", User: "app", Database: "shop",
			}},
			{Name: "DEPLOY_KEY", Source: brokertest.Fixed(key), Protocol: sshbroker.Login{
				Host: "git.test", User: "git", Repositories: []string{"team/*"}, KnownHosts: []string{knownHosts},
			}},
			{Name: "AWS", Protocol: awsbroker.Account{Host: "aws.test", Credentials: brokertest.Credentials}},
		},
	}
	mock, _ := e.startEchoServer()
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: policy})
	assert.Equal(e, "app", b.output(fetch("postgres://app@db.test/shop?sslmode=verify-full")))
	assert.Equal(e, "git-upload-pack 'team/a'", b.output(fetch("ssh://git@git.test:22", "git-upload-pack 'team/a'")))
	signed := b.output(fetch("aws://aws.test", "sqs", "Action=ListQueues"))
	assert.Regexp(e, `^200 AWS4-HMAC-SHA256 Credential=\*{20}/.* Signature=\*{64}\nAction=ListQueues$`, signed)

	assert.Contains(e, b.stderrOfFailure(fetch("postgres://app@db.test/postgres")), "no broker is for")
	assert.Contains(e, b.stderrOfFailure(fetch("ssh://git@git.test:22", "git-upload-pack 'other'")), "no broker may fetch")
	assert.Regexp(e, `^403 .*hands out credentials`, b.output(fetch("aws://aws.test", "sts", "Action=AssumeRole")))
	for _, host := range []string{"db.test", "git.test", "aws.test"} {
		b.awaitDenial(host, egress.BrokerRefused)
	}
	assert.False(e, b.Info().Marked)
}

// secretAsFile checks that the file has all the lines of its secret, and goes with its command.
func secretAsFile(e *env) {
	const key = "-----BEGIN DUMMY-----\ndummy-line\n-----END DUMMY-----\n"
	b := e.createDefault()
	cmd := shell(`cat "$KEY"; echo "$KEY"`)
	cmd.Secrets, cmd.SecretFiles = map[string]egress.Source{"KEY": brokertest.Fixed(key)}, []string{"KEY"}
	path, found := strings.CutPrefix(b.output(cmd), key)
	require.True(e, found, path)
	_, err := b.Files().Lstat(e.ctx, strings.TrimSpace(path))
	assert.ErrorIs(e, err, fs.ErrNotExist)
}
