// Quickstart runs a program in a sandbox, and shows that the program cannot read a
// file that this process can. The example needs nothing but Go.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "quickstart-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	program := filepath.Join(dir, "snoop.wasm")
	secret := filepath.Join(dir, "secret.txt")
	if err := buildGuest(ctx, program); err != nil {
		return err
	}
	if err := os.WriteFile(secret, []byte("the host's secret"), 0o644); err != nil {
		return err
	}

	m, err := sandbox.Open(ctx, sandbox.Config{Providers: []provider.Provider{wasm.New(wasm.Options{})}})
	if err != nil {
		return err
	}
	defer m.Close()

	sb, err := m.Create(ctx, sandbox.Spec{Image: program, Limits: sandbox.Limits{Memory: 64 << 20}})
	if err != nil {
		return err
	}
	defer sb.Close()

	if err := sb.Files().WriteFile(ctx, "/note.txt", []byte("hello, guest"), 0); err != nil {
		return err
	}
	res, err := sb.Exec(ctx, sandbox.Cmd{Args: []string{"snoop", "/note.txt", secret}})
	if err != nil {
		return err
	}
	fmt.Printf("%sexit %d on %s\n", res.Stdout, res.ExitCode, sb.Info().Provider)
	return nil
}

// buildGuest compiles the program snoop for WASI, into the file out. Snoop stands in for untrusted code.
func buildGuest(ctx context.Context, out string) error {
	cmd := exec.CommandContext(ctx, "go", "build", "-o", out, "github.com/sandbox/sandbox/examples/quickstart/snoop")
	cmd.Env = append(os.Environ(), "GOOS=wasip1", "GOARCH=wasm")
	cmd.Stderr = os.Stderr
	return cmd.Run()
}
