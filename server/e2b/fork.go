package e2b

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/sandbox/sandbox"
)

const maxForks = 100

func (s *Server) fork(r *http.Request, e *entry) (reply, error) {
	asked := struct {
		Timeout *float64
		Count   int
	}{Count: 1}
	err := decode(r.Body, &asked)
	timeout, timeoutErr := s.timeoutOf(asked.Timeout)
	if err := cmp.Or(err, timeoutErr); err != nil {
		return reply{}, err
	}
	if asked.Count < 1 || asked.Count > maxForks {
		return reply{}, badRequest("the count must be between 1 and %d", maxForks)
	}
	if err := s.checkRoom(r.Context(), e.tenant); err != nil {
		return reply{}, err
	}
	defer e.tenant.stored.forget()
	if err := s.reserve(e.tenant, asked.Count); err != nil {
		return reply{}, err
	}
	var forks []sandbox.Sandbox
	var level sandbox.Persistence
	err = e.whileRunning(r.Context(), func(g *guest) error {
		if level = g.Info().Persistence; level != sandbox.Memory {
			return unsupported("forking a template that does not keep its memory; take a snapshot without memory instead")
		}
		forks, err = g.Fork(r.Context(), asked.Count, sandbox.ForkOptions{Memory: true})
		return err
	})
	if err != nil {
		e.tenant.sandboxes.Add(int64(-asked.Count))
		return reply{}, err
	}
	planned, results := *e.record.Load(), []map[string]any{}
	planned.Timeout, planned.Idempotency, planned.Volumes = timeout, "", nil
	for _, fork := range forks {
		child, err := s.launch(e.tenant, planned, func(named record) (sandbox.Sandbox, error) {
			return fork, fork.SetPersistence(r.Context(), level, named.ID)
		})
		if err != nil {
			failure, _ := classify(s.conceal(errors.Join(err, fork.Close())))
			results = append(results, map[string]any{"error": failure})
		} else {
			results = append(results, map[string]any{"sandbox": child.connection()})
		}
	}
	return reply{status: http.StatusCreated, body: results}, nil
}
