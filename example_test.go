package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/wasm"
)

// These examples use wasm, which needs nothing installed. With auto.Providers and an
// image such as "python:3.13-slim", the same calls run Linux programs.

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// openExample returns a manager whose default image has the command "hello".
func openExample(cfg sandbox.Config) (m *sandbox.Manager, closeAndRemove func()) {
	dir := must(os.MkdirTemp("", "example"))
	cfg.Providers = []sandbox.Provider{wasm.New(wasm.Options{})}
	cfg.StateDir = dir
	cfg.DefaultImage = "testdata/hello.wasm"
	m = must(sandbox.Open(context.Background(), cfg))
	return m, func() { check(errors.Join(m.Close(), os.RemoveAll(dir))) }
}

func Example() {
	ctx, state := context.Background(), must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(state)
	m := must(sandbox.Open(ctx, sandbox.Config{Providers: []sandbox.Provider{wasm.New(wasm.Options{})}, StateDir: state}))
	defer m.Close()

	sb := must(m.Create(ctx, sandbox.Spec{Image: "testdata/hello.wasm"}))
	defer sb.Close()

	res := must(sb.Exec(ctx, sandbox.Cmd{Args: []string{"hello"}}))
	fmt.Println(res.ExitCode, string(res.Stdout))
	// Output: 0 hello
}

func ExampleManager_Route() {
	m, done := openExample(sandbox.Config{})
	defer done()

	_, err := m.Route(context.Background(), sandbox.Spec{Isolation: sandbox.MicroVM})
	if refusal, ok := errors.AsType[*sandbox.RouteError](err); ok {
		fmt.Println("not", refusal.Rejected[0].Provider)
	}
	// Output: not wasm
}

func ExampleManager_Resume() {
	ctx := context.Background()
	m, done := openExample(sandbox.Config{})
	defer done()

	sb := must(m.Create(ctx, sandbox.Spec{Name: "notes", Persistence: sandbox.Filesystem}))
	check(sb.Files().WriteFile(ctx, "/todo", []byte("ship it"), 0))
	check(sb.Pause(ctx))

	sb = must(m.Resume(ctx, "notes", sandbox.Spec{})) // or in another process, another day
	defer sb.Close()
	fmt.Println(string(must(sb.Files().ReadFile(ctx, "/todo"))))
	// Output: ship it
}

func ExampleSandbox_fork() {
	ctx := context.Background()
	m, done := openExample(sandbox.Config{})
	defer done()
	parent := must(m.Create(ctx, sandbox.Spec{}))
	check(parent.Files().WriteFile(ctx, "/plan", []byte("a"), 0))

	forks := must(parent.Fork(ctx, 2, sandbox.ForkOptions{}))
	check(forks[0].Files().WriteFile(ctx, "/plan", []byte("b"), 0))
	for _, sb := range append(forks, parent) {
		fmt.Print(string(must(sb.Files().ReadFile(ctx, "/plan"))))
	}
	// Output: baa
}

func ExampleManager_NewPool() {
	ctx := context.Background()
	m, done := openExample(sandbox.Config{})
	defer done()
	pool := must(m.NewPool(ctx, sandbox.PoolConfig{Min: 2}))
	check(pool.Ready(ctx))

	mounts := []sandbox.Mount{{Path: "/project", Volume: "project"}}
	sb := must(pool.Claim(ctx, sandbox.Claim{Namespace: "tenant", Mounts: mounts}))
	defer sb.Close()
	fmt.Println(pool.Stats().Hits)
	// Output: 1
}

func ExampleConfig_decide() {
	ctx := context.Background()
	m, done := openExample(sandbox.Config{Decide: func(_ context.Context, _ sandbox.Listing, action audit.Action) error {
		if action.Kind == audit.Command {
			return errors.New("not today")
		}
		return nil
	}})
	defer done()

	_, err := must(m.Create(ctx, sandbox.Spec{})).Exec(ctx, sandbox.Cmd{Args: []string{"hello"}})
	fmt.Println(errors.Is(err, sandbox.ErrRefused), err)
	// Output: true sandbox: refused the command: not today
}
