package e2b

import (
	"errors"
	"net/http"

	"github.com/sandbox/sandbox"
)

// maxForks bounds the forks that one request may ask for.
const maxForks = 100

// fork serves POST /sandboxes/{id}/fork. The answer has a connection or an error for each fork.
func (s *Server) fork(r *http.Request, e *entry) (reply, error) {
	req := struct {
		Timeout *float64
		Count   int
	}{Count: 1}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	timeout, err := s.timeoutOf(req.Timeout)
	if err != nil {
		return reply{}, err
	}
	if req.Count < 1 || req.Count > maxForks {
		return reply{}, badRequest("the count must be between 1 and %d", maxForks)
	}
	if err := s.checkDiskLimit(r.Context(), e.tenant); err != nil {
		return reply{}, err
	}
	defer e.tenant.stored.invalidate()
	if err := s.reserve(e.tenant, req.Count); err != nil {
		return reply{}, err
	}
	var forks []sandbox.Sandbox
	err = e.whileRunning(r.Context(), func(inst *instance) (err error) {
		if !inst.keepsMemory() {
			return unsupported("forking a template that does not keep its memory; " +
				"take a snapshot without memory instead")
		}
		forks, err = inst.Fork(r.Context(), req.Count, sandbox.ForkOptions{Memory: true})
		return err
	})
	if err != nil {
		e.tenant.sandboxes.Add(int64(-req.Count))
		return reply{}, err
	}
	planned := *e.record.Load()
	planned.Timeout = timeout
	planned.Idempotency = ""
	planned.Volumes = nil
	results := []map[string]any{}
	for _, fork := range forks {
		child, err := s.launch(e.tenant, planned, func(named record) (sandbox.Sandbox, error) {
			return fork, fork.SetPersistence(r.Context(), sandbox.Memory, named.ID)
		})
		if err != nil {
			closeErr := fork.Close()
			failure, _ := classify(s.hideHostError(errors.Join(err, closeErr)))
			results = append(results, map[string]any{"error": failure})
		} else {
			results = append(results, map[string]any{"sandbox": child.connection()})
		}
	}
	return reply{status: http.StatusCreated, body: results}, nil
}
