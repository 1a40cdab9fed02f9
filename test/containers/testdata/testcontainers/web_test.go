// Package web is a project's own test, which knows nothing of sandboxes. It is compiled outside and run inside one.
package web

import (
	"io"
	"net/http"
	"os"
	"testing"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/wait"
)

func TestAContainerServes(t *testing.T) {
	server, err := testcontainers.Run(t.Context(), os.Getenv("WEB_IMAGE"),
		testcontainers.WithCmd("httpd", "-f", "-p", "80", "-h", "/www"),
		testcontainers.WithExposedPorts("80/tcp"),
		testcontainers.WithWaitStrategy(wait.ForListeningPort("80/tcp"), wait.ForHTTP("/")))
	testcontainers.CleanupContainer(t, server)
	if err != nil {
		t.Fatal(err)
	}
	if err := server.CopyToContainer(t.Context(), []byte("copied"), "/www/page", 0o644); err != nil {
		t.Fatal(err)
	}
	address, err := server.PortEndpoint(t.Context(), "80/tcp", "http")
	if err != nil {
		t.Fatal(err)
	}
	response, err := http.Get(address + "/page")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if page, err := io.ReadAll(response.Body); err != nil || string(page) != "copied" {
		t.Fatalf("got %q, %v", page, err)
	}
}
