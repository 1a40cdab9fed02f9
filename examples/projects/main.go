// Projects is a web service that keeps one project directory for each user, and runs
// each command on it in a fresh sandbox from a warm pool.
//
//	go run ./examples/projects &
//	curl -d '["sh", "-c", "date >>log; cat log"]' localhost:8080/users/ada/run
//
// The service trusts the user name in the path. A real service would authenticate the user.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

// project is where a sandbox sees its user's directory.
const project = "/project"

func main() {
	listen := flag.String("listen", "localhost:8080", "the address to serve on")
	var spec sandbox.Spec
	flag.StringVar(&spec.Image, "image", "host", "the image to run")
	flag.TextVar(&spec.Isolation, "isolation", spec.Isolation, "the boundaries to accept")
	flag.Parse()

	if err := serve(*listen, spec); err != nil {
		log.Fatal(err)
	}
}

// serve answers requests on address until the process is interrupted.
func serve(address string, spec sandbox.Spec) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// If the last run crashed, Open saves what the users had written.
	m, err := sandbox.Open(ctx, sandbox.Config{
		Providers: auto.Providers(),
		Logger:    slog.Default(),
		Budget:    sandbox.Budget{Sandboxes: 32, Wait: true},
	})
	if err != nil {
		return err
	}
	defer m.Close()
	service, err := newService(ctx, m, spec)
	if err != nil {
		return err
	}
	server := &http.Server{Addr: address, Handler: service, ReadTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// service runs each posted command in a sandbox from its pool.
type service struct{ pool *sandbox.Pool }

// answer is the body of a response.
type answer struct {
	sandbox.Exit
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
}

// newService creates the pool, and waits until the pool has sandboxes ready.
func newService(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec) (http.Handler, error) {
	spec.Dir = project
	spec.Limits.Memory = 256 << 20
	spec.Lifetime = 5 * time.Minute
	pool, err := m.NewPool(ctx, sandbox.PoolConfig{Spec: spec, Min: 2, Max: 8})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /users/{user}/run", service{pool})
	return http.NewCrossOriginProtection().Handler(mux), pool.Ready(ctx)
}

func (s service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var args []string
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&args); err != nil {
		http.Error(w, "the body must be a JSON array of a program and its arguments", http.StatusBadRequest)
		return
	}
	res, err := s.run(r.Context(), r.PathValue("user"), args)
	switch {
	case errors.Is(err, sandbox.ErrInvalid), errors.Is(err, sandbox.ErrCommandNotFound):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case errors.Is(err, sandbox.ErrInUse):
		http.Error(w, "another command has the project", http.StatusConflict)
	case err != nil:
		log.Print(err)
		http.Error(w, "the sandbox failed", http.StatusInternalServerError)
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(answer{res.Exit, string(res.Stdout), string(res.Stderr)}) // the client may have left
	}
}

// run runs a command on a user's project, and returns once the project has been saved.
func (s service) run(ctx context.Context, user string, args []string) (sandbox.Result, error) {
	sb, err := s.pool.Claim(ctx, sandbox.Claim{
		Namespace: user,
		Mounts:    []sandbox.Mount{{Path: project, Volume: "project"}},
	})
	if err != nil {
		return sandbox.Result{}, err
	}
	res, err := sb.Exec(ctx, sandbox.Cmd{Args: args, Timeout: time.Minute, MaxCapture: 64 << 10})
	closeErr := sb.Close() // saves the project, even if the command could not run
	return res, errors.Join(err, closeErr)
}
