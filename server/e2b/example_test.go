package e2b_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/server/e2b"
)

// A client sets E2B_API_URL and E2B_SANDBOX_URL to the server's address, and E2B_API_KEY to its key.
func ExampleNew() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	m, err := sandbox.Open(ctx, sandbox.Config{Providers: auto.Providers()})
	check(err)
	defer m.Close()

	handler, err := e2b.New(ctx, m, e2b.Options{
		Dir:       "/var/lib/myservice/e2b",
		Keys:      map[string]string{"research": os.Getenv("RESEARCH_KEY")},
		Templates: map[string]e2b.Template{"base": {Spec: sandbox.Spec{Image: "python:3.13-slim"}}},
	})
	check(err)
	server := &http.Server{Addr: "127.0.0.1:3000", Handler: handler, ReadHeaderTimeout: 30 * time.Second}
	defer server.Close()
	go func() {
		fmt.Println(server.ListenAndServe())
		stop()
	}()

	<-ctx.Done()
	check(handler.Shutdown(context.Background())) // which pauses the sandboxes, for the next server to find
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
