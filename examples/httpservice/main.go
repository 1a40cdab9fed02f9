// Httpservice embeds the library in a web service that runs each posted Python
// program in a sandbox of its own.
//
//	go run ./examples/httpservice &
//	curl --data-binary 'print(6*7)' localhost:8080/run
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

const (
	maxProgram = 1 << 20
	maxRunning = 8
)

func main() {
	listen := flag.String("listen", "localhost:8080", "the address to serve on")
	spec := sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}}
	flag.StringVar(&spec.Image, "image", "host", "an image that has python3")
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
	m, err := sandbox.Open(ctx, sandbox.Config{Providers: auto.Providers()})
	if err != nil {
		return err
	}
	defer m.Close()

	// Learn now, not at the first request, whether an engine on this host can run spec.
	route, err := m.Route(ctx, spec)
	if err != nil {
		return err
	}
	log.Printf("serving on %s with %s", address, route.Provider)

	handler := newService(m, spec, "python3", 10*time.Second)
	server := &http.Server{Addr: address, Handler: handler, ReadTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// service runs each posted program in a new sandbox.
type service struct {
	manager     *sandbox.Manager
	spec        sandbox.Spec
	interpreter string
	timeout     time.Duration
	// running holds one token for each program that is running.
	running chan struct{}
}

// answer is the body of a response.
type answer struct {
	sandbox.Exit
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
}

func newService(m *sandbox.Manager, spec sandbox.Spec, interpreter string, timeout time.Duration) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /run", &service{m, spec, interpreter, timeout, make(chan struct{}, maxRunning)})
	return http.NewCrossOriginProtection().Handler(mux)
}

func (s *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	program, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxProgram))
	if err != nil {
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
		return
	}
	select {
	case s.running <- struct{}{}:
		defer func() { <-s.running }()
	default:
		http.Error(w, "too many programs are running", http.StatusTooManyRequests)
		return
	}
	res, err := s.run(r.Context(), program)
	if err != nil {
		log.Print(err)
		http.Error(w, "the sandbox failed", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer{res.Exit, string(res.Stdout), string(res.Stderr)}) // the client may have left
}

// run runs program in a new sandbox. If the client goes away, ctx ends and the program is killed.
func (s *service) run(ctx context.Context, program []byte) (sandbox.Result, error) {
	sb, err := s.manager.Create(ctx, s.spec)
	if err != nil {
		return sandbox.Result{}, err
	}
	defer sb.Close()
	if err := sb.Files().WriteFile(ctx, "/tmp/main.py", program, 0); err != nil {
		return sandbox.Result{}, err
	}
	return sb.Exec(ctx, sandbox.Cmd{
		Args:       []string{s.interpreter, "/tmp/main.py"},
		Timeout:    s.timeout,
		MaxCapture: 64 << 10,
	})
}
