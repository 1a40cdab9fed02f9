package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/interpreter"
)

// parseLanguage reads a language's name as E2B's clients write it. The default is Python.
func parseLanguage(name string) interpreter.Language {
	name = strings.ToLower(name)
	switch name {
	case "js":
		return interpreter.JavaScript
	case "ts":
		return interpreter.TypeScript
	}
	return cmp.Or(interpreter.Language(name), interpreter.Python)
}

// defaultContext returns the context that is named after a language, and starts it when it is first wanted.
func (inst *instance) defaultContext(ctx context.Context, language interpreter.Language) (*interpreter.Context, error) {
	inst.contextsMu.Lock()
	defer inst.contextsMu.Unlock()
	c, err := interpreter.Open(ctx, inst.Sandbox, string(language))
	if errors.Is(err, sandbox.ErrNotFound) {
		return inst.startContextLocked(ctx, interpreter.Options{Name: string(language), Language: language})
	}
	return c, err
}

// listedDefaults are the default contexts that every sandbox has as far as a client can tell, started or not.
var listedDefaults = []interpreter.Language{interpreter.Python, interpreter.JavaScript}

// openContext returns the context with an id that a client has been given.
func (inst *instance) openContext(ctx context.Context, id string) (*interpreter.Context, error) {
	if slices.Contains(listedDefaults, interpreter.Language(id)) {
		return inst.defaultContext(ctx, interpreter.Language(id))
	}
	return interpreter.Open(ctx, inst.Sandbox, id)
}

// maxContexts bounds the interpreter contexts of one sandbox.
const maxContexts = 32

// startContextLocked starts a context, unless the sandbox has too many. It needs inst.contextsMu.
func (inst *instance) startContextLocked(ctx context.Context, opts interpreter.Options) (*interpreter.Context, error) {
	all, err := interpreter.List(ctx, inst.Sandbox)
	if err != nil {
		return nil, err
	}
	if len(all) >= maxContexts {
		return nil, statusError(http.StatusTooManyRequests,
			"a sandbox may have %d contexts; remove one first", maxContexts)
	}
	return interpreter.Start(ctx, inst.Sandbox, opts)
}

func describeContext(info interpreter.Info) map[string]any {
	return map[string]any{"id": info.ID, "language": info.Language, "cwd": info.Dir}
}

// listContexts serves GET /contexts.
func listContexts(w http.ResponseWriter, r *http.Request, inst *instance) error {
	all, err := interpreter.List(r.Context(), inst.Sandbox)
	if err != nil {
		return err
	}
	for _, language := range listedDefaults {
		if !slices.ContainsFunc(all, func(info interpreter.Info) bool { return info.ID == string(language) }) {
			all = append(all, interpreter.Info{ID: string(language), Language: language, Dir: inst.Info().Dir})
		}
	}
	var defaults, created []map[string]any
	for _, info := range all {
		if info.ID == string(info.Language) {
			defaults = append(defaults, describeContext(info))
		} else {
			created = append(created, describeContext(info))
		}
	}
	described := slices.Concat(defaults, created)
	writeJSON(w, http.StatusOK, described)
	return nil
}

// createContext serves POST /contexts.
func createContext(w http.ResponseWriter, r *http.Request, inst *instance) error {
	var req struct{ Language, Cwd string }
	if err := decode(http.MaxBytesReader(w, r.Body, maxBody), &req); err != nil {
		return err
	}
	// Contexts are listed by id, and clients expect the newest last.
	id := fmt.Sprintf("%016x-%.8s", time.Now().UnixNano(), strings.ToLower(rand.Text()))
	opts := interpreter.Options{Name: id, Language: parseLanguage(req.Language), Dir: req.Cwd}
	inst.contextsMu.Lock()
	c, err := inst.startContextLocked(r.Context(), opts)
	inst.contextsMu.Unlock()
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, describeContext(c.Info()))
	return nil
}

// onContext makes a handler that calls act on the context whose id is in the path.
func onContext(act func(*interpreter.Context, context.Context) error) instanceHandler {
	return func(w http.ResponseWriter, r *http.Request, inst *instance) error {
		c, err := inst.openContext(r.Context(), r.PathValue("id"))
		if err != nil {
			return err
		}
		if err := act(c, r.Context()); err != nil {
			return err
		}
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
}

var (
	deleteContext  = onContext((*interpreter.Context).Close)
	restartContext = onContext((*interpreter.Context).Restart)
)
