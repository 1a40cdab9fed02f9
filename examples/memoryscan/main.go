// Memoryscan counts a token's occurrences in a sandbox's raw memory image: once
// when the token is passed as a plain variable, and once as a secret. Given the URLs of brokers, it also runs a script
// that logs in through them, and then counts $PGPASSWORD, $SSH_KEY and $AWS_SECRET_ACCESS_KEY.
//
//	go run ./examples/memoryscan
//	go run ./examples/memoryscan -provider firecracker -image busybox
//	go run ./examples/memoryscan -ssh ssh://git@git.example -script 'git clone git@git.example:team/app /tmp/app'
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/egress"
)

func main() {
	spec := sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}}
	flag.StringVar(&spec.Provider, "provider", "", "the engine to use")
	flag.StringVar(&spec.Image, "image", "host", "an image with a shell")
	var l logins
	flag.StringVar(&l.postgres, "postgres", "", "postgres://USER@HOST/DATABASE")
	flag.StringVar(&l.ssh, "ssh", "", "ssh://USER@HOST")
	flag.StringVar(&l.aws, "aws", "", "aws://HOST")
	flag.StringVar(&l.script, "script", "", "a shell script that uses those")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := run(context.Background(), cfg, spec, l, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, cfg sandbox.Config, spec sandbox.Spec, l logins, out io.Writer) error {
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.Close()

	token := "dummy-" + rand.Text()
	plain := spec
	secret := spec
	plain.Env = map[string]string{"TOKEN": token}
	secret.Egress.Secrets = []egress.Secret{{
		Name:   "TOKEN",
		For:    []string{"api.example"},
		Source: egress.Func(func(context.Context) (string, error) { return token, nil }),
	}}
	for _, way := range []struct {
		name string
		spec sandbox.Spec
	}{{"a plain variable", plain}, {"a secret", secret}} {
		n, err := countInMemory(ctx, m, way.spec, useToken, map[string]string{"TOKEN": token})
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "as %s: %d\n", way.name, n)
	}
	credentials, err := l.addTo(&spec.Egress)
	if err != nil || len(credentials) == 0 {
		return err
	}
	n, err := countInMemory(ctx, m, spec, l.script, credentials)
	if err == nil {
		fmt.Fprintf(out, "after logins through %d brokers: %d\n", len(credentials), n)
	}
	return err
}

// useToken leaves a process running that has used $TOKEN.
const useToken = `header="Authorization: Bearer $TOKEN"; (sleep 3600; echo "$header") &`

// countInMemory runs a script in a new sandbox, snapshots the sandbox's memory, and returns how often the values occur
// there.
func countInMemory(
	ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, script string, values map[string]string,
) (n int, _ error) {
	sb, err := m.Create(ctx, spec)
	if err != nil {
		return 0, err
	}
	defer sb.Close()
	result, err := sb.Exec(ctx, sandbox.Cmd{Args: []string{"sh", "-ec", script}})
	if err != nil {
		return 0, err
	}
	if result.ExitCode != 0 {
		return 0, fmt.Errorf("the script failed: %q", result.Stderr)
	}
	id, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{Memory: true})
	if err != nil {
		return 0, err
	}
	store, err := m.Snapshots()
	if err != nil {
		return 0, err
	}
	// Scan decrypts the engine's own files, and reads them as they are.
	findings, err := store.Scan(ctx, id, values)
	if err != nil {
		return 0, err
	}
	for _, finding := range findings {
		if strings.HasPrefix(finding.Path, "(memory)") {
			n += finding.Count
		}
	}
	return n, store.Remove(ctx, id)
}
