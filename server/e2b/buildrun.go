package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/egress"
)

// A runningBuild is a build from its start until its end has been recorded.
type runningBuild struct {
	server *Server
	tenant *tenant
	cancel context.CancelCauseFunc
	log    buildLog

	// template is the id of the built template, and record is what will be recorded there.
	template string
	record   templateBuild
	recipe   *recipe
	// fromImage is a registry's image that the client has named, and fromBuild another build's. With neither, the build
	// starts from the image of the operator's template.
	fromImage, fromBuild string
	isForced             bool
	// step is the one at work.
	step string
}

// run builds, and records the end.
func (b *runningBuild) run(ctx context.Context) {
	s, t := b.server, b.tenant
	defer b.cancel(nil)
	b.step = baseStep
	if err := b.buildInTurn(ctx); err != nil {
		if s.lifetime.Err() != nil {
			err = errBuildInterrupted
		}
		b.record.Failure = buildFailure{Message: b.explain(err), Step: b.step}
		b.log.note(b.step, "error", b.record.Failure.Message)
	}
	logErr := s.buildLogsOf(t).put(b.record.ID, b.log.all())
	recordErr := s.recordEnd(t, b.template, b.record)
	if err := errors.Join(logErr, recordErr); err != nil && !isNotFound(err) {
		s.opts.Logger.Error("the end of a build was not recorded", "tenant", t.name, "build", b.record.ID, "error", err)
	}
	t.stored.invalidate()
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.builds, b.record.ID)
}

// buildInTurn waits until the tenant may have another build at work, and then builds.
func (b *runningBuild) buildInTurn(ctx context.Context) error {
	select {
	case b.tenant.building <- struct{}{}:
		defer func() { <-b.tenant.building }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	timeout := min(buildTimeout, b.server.opts.Limits.Timeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, badRequest("the build has taken more than %v", timeout))
	defer cancel()
	err := b.buildImage(ctx)
	if err == nil && b.record.Startup != (startup{}) {
		b.step = lastStep
		err = b.captureMemory(ctx)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// spec returns the spec of the operator's template, with the build's limits.
func (b *runningBuild) spec() sandbox.Spec {
	t := b.server.templates[b.record.Template]
	spec := t.spec
	spec.Limits = t.limitsWith(b.record.Limits)
	spec.Outlive = 0 // a build ends with its server
	return spec
}

// buildImage runs the steps, which may reach every host that the client could ask for.
func (b *runningBuild) buildImage(ctx context.Context) error {
	ceiling := b.server.opts.Ceiling
	opts := build.Options{
		Name: b.record.imageName(), Dockerfile: []byte(strings.Join(b.recipe.lines, "\n")),
		Args: map[string]string{baseArg: b.fromImage, newlineArg: "\n"}, Images: b.recipe.images,
		NoCache: b.isForced, NoCacheFrom: b.recipe.firstForced, Spec: b.spec(), Output: &b.log,
		OnStep: func(step build.Step) { b.noteStep(ctx, step) },
		AllowImage: func(image string) error {
			if strings.HasPrefix(image, "built:") || !ceiling.allowsImage(image) {
				return statusError(http.StatusForbidden,
					"this server does not allow the image %.200q; its operator can add that to the ceiling's images", image)
			}
			return nil
		},
	}
	opts.Spec.Egress.Allow = slices.Concat(opts.Spec.Egress.Allow, ceiling.Allow)
	opts.Spec.Egress.AllowAll = opts.Spec.Egress.AllowAll || ceiling.AllowAll
	if b.fromImage == "" {
		base, err := b.templatesImage(ctx)
		if err != nil {
			return err
		}
		opts.Args[baseArg], opts.Images["template"] = "template", base
	}
	b.log.note(baseStep, "info", "FROM "+cmp.Or(b.fromImage, "the template"))
	img, err := build.Build(ctx, b.tenant.manager, opts)
	if failure, ok := errors.AsType[*build.StepError](err); ok {
		b.step = b.recipe.stepAt(failure.Line)
	}
	b.record.Image = img.Ref
	return err
}

// templatesImage returns the image of the template that the build starts from.
func (b *runningBuild) templatesImage(ctx context.Context) (string, error) {
	spec := b.spec()
	path, isDockerfile := strings.CutPrefix(spec.Image, "dockerfile:")
	switch {
	case b.fromBuild != "":
		return b.fromBuild, nil
	case isDockerfile:
		return build.OnDemand(ctx, b.tenant.manager, path, "e2b/operators", spec)
	case spec.Image == "" || spec.Image == "host" || strings.HasPrefix(spec.Image, "dir:"):
		return "", unsupported(fmt.Sprintf("building on the template %q, which has no image with layers; "+
			"start from an image, or have the operator give it one", b.record.Template))
	}
	return b.server.imageFor(ctx, b.tenant, spec.Image, builtImage{})
}

// noteStep logs each of the client's steps as it begins. It ends the build once the tenant is past its disk limit.
func (b *runningBuild) noteStep(ctx context.Context, step build.Step) {
	if current := b.recipe.stepAt(step.Line); current != b.step {
		b.step = current
		b.log.note(current, "info", b.recipe.headings[current])
	}
	switch {
	case step.Cached && b.step != baseStep:
		b.log.note(b.step, "info", "CACHED")
	case step.Done && !step.Cached:
		b.tenant.stored.invalidate()
		if err := b.server.checkDiskLimit(ctx, b.tenant); err != nil {
			b.cancel(err)
		}
	}
}

// captureMemory runs the start command. Where the engine can, it keeps the memory for sandboxes to start from.
func (b *runningBuild) captureMemory(ctx context.Context) (err error) {
	spec := builtImage{Ref: b.record.Image}.applyTo(b.spec())
	keepsMemory := spec.Persistence == sandbox.Memory
	route, err := b.tenant.manager.Route(ctx, spec)
	if err != nil {
		return err
	}
	spec.Provider, spec.Persistence = route.Provider, sandbox.Ephemeral
	sb, err := b.tenant.manager.Create(ctx, spec)
	if err != nil {
		return err
	}
	defer sb.Close()
	b.log.note(lastStep, "info", "START "+b.record.Startup.Start)
	if err := b.record.Startup.run(ctx, sb, &b.log); err != nil || !keepsMemory {
		return err
	}
	b.record.Memory, err = sb.Snapshot(ctx, sandbox.SnapshotOptions{Memory: true})
	return err
}

// explain returns the reason that a client is given for a failure.
func (b *runningBuild) explain(err error) string {
	failure, isStep := errors.AsType[*build.StepError](err)
	if !isStep {
		return messageOf(b.server.hideHostError(err))
	}
	cause := failure.Err
	command, isCommand := b.recipe.commands[b.step]
	var text string
	switch {
	case isCommand && errors.Is(cause, sandbox.ErrUnknownUser): // in the words that E2B's clients look for
		user := strings.TrimPrefix(b.recipe.lines[failure.Line-2], "USER ")
		text = fmt.Sprintf("command failed: unauthenticated: invalid username: '%s'", user)
	case errors.Is(cause, sandbox.ErrImageNotFound) && b.step != baseStep:
		text = "the step's files have not been uploaded"
	case failure.ExitCode != 0, errors.Is(cause, sandbox.ErrOutOfMemory),
		b.fromImage != "" && (errors.Is(cause, sandbox.ErrImageNotFound) || errors.Is(cause, sandbox.ErrBadImage)):
		text = messageOf(cause)
	default:
		text = messageOf(b.server.hideHostError(cause))
	}
	if isCommand {
		text = fmt.Sprintf("failed to run command '%.500s': %s", command, text)
	}
	for _, d := range failure.Denied {
		text += "; " + (&egress.Denial{Host: d.Host, Port: d.Port, Reason: d.Reason}).Error()
	}
	return fmt.Sprintf("%.4000s", text)
}
