// Memoryscan counts a token's occurrences in a sandbox's raw memory image: once
// when the token is passed as a plain variable, and once as a secret.
//
//	go run ./examples/memoryscan
//	go run ./examples/memoryscan -provider firecracker -image busybox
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
	spec := sandbox.Spec{Limits: sandbox.Limits{Memory: 128 << 20}}
	flag.StringVar(&spec.Provider, "provider", "", "the engine to use")
	flag.StringVar(&spec.Image, "image", "host", "an image with a shell")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := run(context.Background(), cfg, spec, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, cfg sandbox.Config, spec sandbox.Spec, out io.Writer) error {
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
		n, err := countInMemory(ctx, m, way.spec, token)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "as %s: %d\n", way.name, n)
	}
	return nil
}

// countInMemory leaves a process that uses $TOKEN running in a new sandbox, snapshots the sandbox's memory, and
// returns how often token occurs there.
func countInMemory(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, token string) (n int, _ error) {
	sb, err := m.Create(ctx, spec)
	if err != nil {
		return 0, err
	}
	defer sb.Close()
	const script = `header="Authorization: Bearer $TOKEN"; (sleep 3600; echo "$header") &`
	if _, err := sb.Exec(ctx, sandbox.Cmd{Args: []string{"sh", "-c", script}}); err != nil {
		return 0, err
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
	findings, err := store.Scan(ctx, id, map[string]string{"TOKEN": token})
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
