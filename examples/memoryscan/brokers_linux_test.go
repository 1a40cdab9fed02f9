package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

func TestAfterRealLogins(t *testing.T) {
	certificate := webtest.NewCertificate(t, "db.test", "s3.test")
	db, git, store := brokertest.Postgres(t, certificate), brokertest.SSHD(t), brokertest.S3(t, certificate)
	for name, value := range map[string]string{
		"PGPASSWORD": brokertest.Password, "SSH_KEY": git.Read(t, "user"), "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_ACCESS_KEY_ID": brokertest.KeyID, "AWS_SECRET_ACCESS_KEY": brokertest.SecretKey,
	} {
		t.Setenv(name, value)
	}
	spec := sandbox.Spec{Image: "host", Egress: egress.Policy{Routes: []egress.Route{db.Route, git.Route, store.Route}}}
	var out strings.Builder
	require.NoError(t, run(t.Context(), exampletest.Config(t), spec, logins{
		postgres: "postgres://app@db.test/shop", ssh: "ssh://git@git.test?known-hosts=" + git.Dir + "/known_hosts", aws: "aws://s3.test",
		script: `git clone -q git@git.test:one.git /tmp/one; mkfifo /tmp/ready; /usr/bin/python3 -c '
import boto3, psycopg2, time
s3 = boto3.client("s3", endpoint_url="https://s3.test")
s3.list_buckets()
db = psycopg2.connect("host=db.test user=app dbname=shop")
print("ready", flush=True)
time.sleep(3600)' >/tmp/ready & read state </tmp/ready`,
	}, &out))
	assert.Regexp(t, `^as a plain variable: [1-9]\d*\nas a secret: 0\nafter logins through 3 brokers: 0\n$`, out.String())
}
