package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/interpreter"
)

// parseLanguage reads a language's name as E2B's clients write it. The default is Python.
func parseLanguage(name string) interpreter.Language {
	name = strings.ToLower(name)
	if name == "js" {
		return interpreter.JavaScript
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
	described := []map[string]any{}
	for _, info := range all {
		described = append(described, describeContext(info))
	}
	writeJSON(w, http.StatusOK, described)
	return nil
}

// createContext serves POST /contexts.
func createContext(w http.ResponseWriter, r *http.Request, inst *instance) error {
	var req struct{ Language, Cwd string }
	if err := decode(http.MaxBytesReader(w, r.Body, maxBody), &req); err != nil {
		return err
	}
	opts := interpreter.Options{Language: parseLanguage(req.Language), Dir: req.Cwd}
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
		c, err := interpreter.Open(r.Context(), inst.Sandbox, r.PathValue("id"))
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
