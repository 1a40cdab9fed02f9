package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/server/preview"
)

// previewPort is the guest's port that USER.localhost leads to.
const previewPort = 3000

// A service keeps nothing of its own. A sandbox has its user's name, and a command the label that the user chose.
type service struct {
	manager *sandbox.Manager
	spec    sandbox.Spec
	// starting keeps two requests from starting one command twice.
	starting sync.Mutex
}

func (s *service) routes() http.Handler {
	api := http.NewServeMux()
	api.HandleFunc("PUT /users/{user}", s.createUser)
	api.HandleFunc("PUT /users/{user}/commands/{label}", s.inSandbox(s.start))
	api.HandleFunc("POST /users/{user}/commands/{label}/input", s.inSandbox(input))
	api.HandleFunc("GET /users/{user}/commands/{label}/output", s.inSandbox(output))
	guarded := http.NewCrossOriginProtection().Handler(api)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, _, isPreview := strings.Cut(r.Host, ".localhost"); isPreview {
			(&preview.Handler{Wake: s.waker(user), Port: previewPort}).ServeHTTP(w, r)
			return
		}
		guarded.ServeHTTP(w, r)
	})
}

// waker returns a function that finds a user's sandbox in any state: this process's, paused, unowned, or still the
// last version's.
func (s *service) waker(user string) func(context.Context) (sandbox.Sandbox, error) {
	return preview.Resume(s.manager, user, sandbox.Spec{}, nil)
}

// adoptAll takes over the sandboxes that are running, since those whose users are quiet would otherwise end.
func (s *service) adoptAll(ctx context.Context) {
	all, err := s.manager.List(ctx, nil)
	if err != nil {
		log.Print(err)
	}
	for _, listing := range all {
		if listing.State == sandbox.Paused {
			continue
		}
		go func() {
			if _, err := s.waker(listing.Name)(ctx); err != nil && ctx.Err() == nil {
				log.Print(err)
			}
		}()
	}
}

func (s *service) createUser(w http.ResponseWriter, r *http.Request) {
	spec := s.spec
	spec.Name = r.PathValue("user")
	_, err := s.manager.Create(r.Context(), spec)
	report(w, err)
}

// inSandbox returns a handler that calls serve with the sandbox of the request's user.
func (s *service) inSandbox(serve func(http.ResponseWriter, *http.Request, sandbox.Sandbox) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, 1<<20)
		sb, err := s.waker(r.PathValue("user"))(r.Context())
		if err == nil {
			err = serve(w, r, sb)
		}
		report(w, err)
	}
}

func report(w http.ResponseWriter, err error) {
	switch {
	case err == nil:
	case errors.Is(err, sandbox.ErrNotFound), errors.Is(err, sandbox.ErrNoProcess):
		http.Error(w, "no such user or command", http.StatusNotFound)
	default:
		log.Print(err)
		http.Error(w, "the sandbox failed", http.StatusInternalServerError)
	}
}

// find returns the newest command that has the request's label.
func find(r *http.Request, sb sandbox.Sandbox) (sandbox.ProcessInfo, error) {
	commands, err := sb.Processes(r.Context())
	for _, command := range slices.Backward(commands) {
		if command.Label == r.PathValue("label") {
			return command, nil
		}
	}
	return sandbox.ProcessInfo{}, cmp.Or(err, sandbox.ErrNoProcess)
}

// start runs the command in the body on a terminal, unless one with that label is running.
func (s *service) start(_ http.ResponseWriter, r *http.Request, sb sandbox.Sandbox) error {
	cmd := sandbox.Cmd{Label: r.PathValue("label"), Terminal: &sandbox.WindowSize{Rows: 24, Cols: 80}, OpenStdin: true}
	if err := json.NewDecoder(r.Body).Decode(&cmd.Args); err != nil {
		return err
	}
	s.starting.Lock()
	defer s.starting.Unlock()
	if running, err := find(r, sb); err == nil && running.Exit == nil {
		return nil
	}
	p, err := sb.Start(r.Context(), cmd)
	if err == nil {
		p.Detach()
	}
	return err
}

// input types the body on the command's terminal.
func input(_ http.ResponseWriter, r *http.Request, sb sandbox.Sandbox) error {
	keys, readErr := io.ReadAll(r.Body)
	command, findErr := find(r, sb)
	if err := cmp.Or(readErr, findErr); err != nil {
		return err
	}
	p, err := sb.Attach(r.Context(), command.ID, sandbox.AttachOptions{Offset: command.Offset})
	if err != nil {
		return err
	}
	defer p.Detach()
	return p.Input(r.Context(), keys)
}

// output streams what the command prints. A client that was cut off asks again, with the count of bytes that it has.
func output(w http.ResponseWriter, r *http.Request, sb sandbox.Sandbox) error {
	offset, _ := strconv.ParseInt(r.FormValue("offset"), 10, 64) // the default is the start
	command, err := find(r, sb)
	if err != nil {
		return err
	}
	printed, terminal := io.Pipe()
	defer printed.Close()
	p, err := sb.Attach(r.Context(), command.ID, sandbox.AttachOptions{Stdout: terminal, Offset: offset})
	if err != nil {
		return err
	}
	defer p.Detach()
	go func() {
		defer terminal.Close()
		_, _ = p.Wait(r.Context()) // whatever ends the stream, the client asks again
	}()
	w.Header().Set("Content-Type", "application/octet-stream")
	_, _ = io.Copy(flushing{w}, printed) // likewise
	return nil
}

// flushing sends each write to the client at once.
type flushing struct{ http.ResponseWriter }

func (f flushing) Write(data []byte) (int, error) {
	n, err := f.ResponseWriter.Write(data)
	return n, cmp.Or(err, http.NewResponseController(f.ResponseWriter).Flush())
}
