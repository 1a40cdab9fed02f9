package tools

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/sandbox/sandbox"
)

// A handler does the work of a tool whose arguments are In, and fills in the reply.
type handler[In any] func(context.Context, sandbox.Sandbox, In, *reply) error

// define completes a tool. Each call holds that many slots while handle runs, so the sandbox is not replaced meanwhile.
func define[In any](s *Set, tool Tool, slots int64, handle handler[In]) Tool {
	schema, validator := schemaFor[In]()
	tool.Schema = schema
	tool.Call = func(ctx context.Context, arguments json.RawMessage) Reply {
		r := &reply{room: s.opts.MaxOutput}
		var in In
		if err := decode(arguments, validator, &in); err != nil {
			r.fail("The arguments do not fit the tool's schema: %s", shorten(err.Error(), 0, maxNote))
			return r.result()
		}
		s.call(ctx, slots, string(arguments), r, func(sb sandbox.Sandbox) error {
			err := handle(ctx, sb, in, r)
			if s.opts.OnChanges != nil && (tool.Effect == Runs || tool.Effect == Changes) {
				s.reportChanges(ctx, s.Sandbox(), r) // which is no longer sb after a rollback
			}
			return err
		})
		return r.result()
	}
	return tool
}

// schemaFor panics unless In is a type that JSON can describe.
func schemaFor[In any]() (json.RawMessage, *jsonschema.Resolved) {
	schema, err := jsonschema.For[In](nil)
	if err != nil {
		panic(err)
	}
	text, marshalErr := json.Marshal(schema)
	validator, resolveErr := schema.Resolve(nil)
	if err := errors.Join(marshalErr, resolveErr); err != nil {
		panic(err)
	}
	return text, validator
}

// decode takes no arguments for none. A null is an argument that is left out, as models in a strict mode send it.
func decode(arguments json.RawMessage, validator *jsonschema.Resolved, in any) error {
	if len(arguments) == 0 {
		arguments = json.RawMessage("{}")
	}
	members := map[string]any{}
	if err := json.Unmarshal(arguments, &members); err != nil {
		return err
	}
	given := map[string]any{}
	for name, value := range members {
		if value != nil {
			given[name] = value
		}
	}
	if err := validator.Validate(given); err != nil {
		return err
	}
	plain, err := json.Marshal(given) // in which 5.0 is an integer
	if err != nil {
		return err
	}
	return json.Unmarshal(plain, in)
}

// call runs work on the sandbox, and adds to r what else the model should know.
func (s *Set) call(ctx context.Context, slots int64, arguments string, r *reply, work func(sandbox.Sandbox) error) {
	if err := s.awaitSandbox(ctx); err != nil {
		r.fail("The sandbox has not started: %s", shorten(withoutHostPaths(messageOf(err), ""), 0, maxNote))
		return
	}
	s.keeping.Do(func() { keepFiles(context.WithoutCancel(ctx), s.Sandbox()) })
	s.restartIfDead(ctx)
	if err := s.acquireSlots(ctx, slots); err != nil {
		r.fail("%s", messageOf(err))
		return
	}
	sb := s.Sandbox()
	since := s.opts.Denials.position()
	err := work(sb)
	s.calls.Release(slots)

	s.restartIfDead(ctx)
	if err != nil {
		advice := adviceFor(err)
		if sb.Err() != nil && s.Sandbox() != sb {
			advice = "" // the sandbox that failed has been replaced
		}
		message := messageOf(err)
		if !errors.Is(err, sandbox.ErrCommandNotFound) { // which has the guest's PATH
			message = withoutHostPaths(message, arguments)
		}
		r.fail("%s%s", shorten(message, 0, maxNote), advice)
	}
	s.opts.Denials.report(r, sb.Info().ID, since)
	s.addAnnouncements(r)
}

// awaitSandbox waits while the sandbox is pending.
func (s *Set) awaitSandbox(ctx context.Context) error {
	select {
	case <-s.ready:
		return s.failure
	case <-ctx.Done():
		return ctx.Err()
	}
}

// acquireSlots waits for slots of s.calls, unless too many calls are waiting already.
func (s *Set) acquireSlots(ctx context.Context, slots int64) error {
	defer s.waiting.Add(-1)
	if s.waiting.Add(1) > maxWaiting {
		return fmt.Errorf("%w: %d calls are waiting; send more once they have been answered",
			sandbox.ErrLimit, maxWaiting)
	}
	return s.calls.Acquire(ctx, slots)
}

// timeout checks the timeout that the model has asked for. Zero stands for the default.
func (s *Set) timeout(seconds float64) (time.Duration, error) {
	most := s.opts.MaxTimeout.Seconds()
	switch {
	case seconds == 0:
		return min(defaultTimeout, s.opts.MaxTimeout), nil
	case seconds < 0.001 || seconds > most:
		return 0, fmt.Errorf("timeout_seconds must be from 0.001 to %g; run longer work in the background", most)
	}
	return time.Duration(seconds * float64(time.Second)), nil
}
