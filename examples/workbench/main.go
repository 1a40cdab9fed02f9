// Workbench gives each user a sandbox whose commands go on while the service is redeployed, and if it crashes.
//
//	go run ./examples/workbench &
//	curl -X PUT localhost:8080/users/ada
//	curl -X PUT -d '["python3", "-m", "http.server", "3000"]' localhost:8080/users/ada/commands/server
//	curl ada.localhost:8080
//	curl localhost:8080/users/ada/commands/server/output?offset=0
//
// Start the next version, and then send SIGTERM to this one. It checks nobody's identity, as a real service must.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

func main() {
	listen := flag.String("listen", "localhost:8080", "the address to serve on")
	spec := sandbox.Spec{
		Persistence: sandbox.Memory, Limits: sandbox.Limits{Memory: 256 << 20},
		Outlive:     5 * time.Minute,  // the longest that the service may be down
		IdleTimeout: 15 * time.Minute, // after which the sandbox is paused, until its next request
	}
	flag.StringVar(&spec.Image, "image", "host", "the users' image")
	flag.Parse()

	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	if err := serve(listener, sandbox.Config{Providers: auto.Providers()}, spec); err != nil {
		log.Fatal(err)
	}
}

// serve answers requests until the process is told to end, and then leaves the sandboxes to its successor.
func serve(listener net.Listener, cfg sandbox.Config, spec sandbox.Spec) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	m, err := sandbox.Open(context.Background(), cfg)
	if err != nil {
		return err
	}
	defer m.Close()

	s := &service{manager: m, spec: spec}
	go s.adoptAll(ctx)
	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return m.Detach(context.Background())
}
