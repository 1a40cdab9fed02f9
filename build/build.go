// Package build makes images from Dockerfiles, with no daemon and no root.
//
// Each RUN is a sandbox of the manager: it has a boundary, an egress policy and a signed log, and its secrets stay
// outside. What it changes becomes the next layer. COPY and ADD need no sandbox, since the host writes their layers.
// The result is an OCI image, which a [sandbox.Spec] names as "built:NAME".
//
// A Dockerfile and its context are hostile input. They can name no file outside the context, no image on this
// machine's disk but a built one. Steps and downloads reach only what the policy allows. The host itself pulls the
// images that a Dockerfile names, from any registry unless [Options.AllowImage] or the ceiling refuses that.
package build

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// Options say what to build. Only Name is required, and Context or Dockerfile.
type Options struct {
	// Name is NAME[:TAG]. It moves to the new image once that is whole.
	Name string
	// Context is the directory that COPY and ADD read. If it is empty, they find nothing.
	Context string
	// File is the path of the Dockerfile. The default is "Dockerfile" or "Containerfile" in Context. If Dockerfile is
	// set, that is its text, and File only names it in errors.
	File       string
	Dockerfile []byte
	// Args are the values of ARG instructions, and Target is the stage to build. The default is the last.
	Args   map[string]string
	Target string
	// Images has images to use in the place of those that FROM and --from name. Any image with layers will do.
	Images map[string]string
	// AllowImage, if set, can refuse each image that the Dockerfile names. The manager's ceiling holds too.
	AllowImage func(image string) error
	// NoCache runs every step again. NoCacheFrom, if it is set, does so for the steps from that line on.
	NoCache     bool
	NoCacheFrom int

	// Spec describes the sandboxes of the steps. Its Isolation, Provider, Require, Limits, GPUs, Labels, Egress,
	// AllowNewPrivileges and Pull count, and its Lifetime bounds each step. A secret mount whose id is the name of one of
	// the policy's secrets has that secret's placeholder.
	Spec sandbox.Spec
	// LateSecrets are for what cannot go through the gateway. A step that mounts one by its id gets its real value, as
	// with [sandbox.Cmd.Secrets], and fails if it leaves that in a file.
	LateSecrets map[string]egress.Source

	// OnStep is called as each instruction begins, and again when it has ended well.
	OnStep func(Step)
	// Output gets all that the steps print.
	Output io.Writer
	// OnFailure is called with the sandbox of a RUN that has failed, before that is closed, and with the step's command.
	OnFailure func(ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd)

	_ [0]func() // so that it can gain fields of any type
}

// A Step is one instruction of a Dockerfile.
type Step struct {
	Line int `json:"line"`
	// Text is its first line.
	Text string `json:"text"`
	// Done says that it has ended, and Cached that an earlier build's result stood for it.
	Done   bool `json:"done,omitzero"`
	Cached bool `json:"cached,omitzero"`
	// Log is the id of its sandbox's record in [sandbox.Manager.Audit], if it had a sandbox.
	Log string `json:"log,omitzero"`
}

// A StepError is an instruction that has failed, or that cannot be obeyed.
type StepError struct {
	File string
	Step
	// ExitCode is a RUN's status, and Output the end of what it printed.
	ExitCode int
	Output   []byte
	// Denied has the first few destinations that the step was denied.
	Denied []egress.Event
	Err    error
}

func (e *StepError) Error() string {
	text := fmt.Sprintf("%s:%d: ", e.File, e.Line)
	if e.Text != "" {
		text += e.Text + ": "
	}
	causes := []string{e.Err.Error()}
	for _, d := range e.Denied {
		causes = append(causes, (&egress.Denial{Host: d.Host, Port: d.Port, Reason: d.Reason}).Error())
	}
	return printable.Line(text + strings.Join(causes, "; "))
}

func (e *StepError) Unwrap() error { return e.Err }

// Build builds an image in the manager's namespace. If it fails, Name stays as it was, and the steps that succeeded are
// cached. A fault of the Dockerfile is a [*StepError].
func Build(ctx context.Context, m *sandbox.Manager, opts Options) (Image, error) {
	name, err := parseName(opts.Name)
	if err != nil {
		return Image{}, err
	}
	var result Image
	err = withSession(ctx, m, func(s *session) error {
		lock, err := s.store.LockName(ctx, name)
		if err != nil {
			return err
		}
		defer lock.Close()
		b := &builder{session: s, opts: opts, stages: map[int]*stage{}}
		defer b.close()
		if err := b.load(); err != nil {
			return err
		}
		last, err := b.buildTarget(ctx)
		if err != nil {
			return err
		}
		result, err = s.tag(name, last.image)
		return err
	})
	return result, err
}

// OnDemand is a [sandbox.Config.Build]. path is a Dockerfile, whose directory is its context, or a directory that has
// one. The steps get the boundary, the limits and the egress of the sandbox that needs the image.
func OnDemand(ctx context.Context, m *sandbox.Manager, path, name string, spec sandbox.Spec) (string, error) {
	img, err := Build(ctx, m, OptionsFor(path, name, spec))
	return img.Ref, err
}

// OptionsFor returns the options that [OnDemand] builds with, for a [sandbox.Config.Build] that adds to them.
func OptionsFor(path, name string, spec sandbox.Spec) Options {
	opts := Options{Name: name, Context: path, Spec: spec}
	opts.Spec.Lifetime = 0 // that is the sandbox's own
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		opts.Context, opts.File = filepath.Dir(path), path
	}
	return opts
}

// parseName checks NAME[:TAG], which may start with "built:".
func parseName(text string) (string, error) {
	ref, err := imageref.ParseBuilt(strings.TrimPrefix(text, string(imageref.Built)))
	if err == nil && ref.Digest != "" {
		err = fmt.Errorf("%.100q has a digest", text)
	}
	if err != nil {
		return "", errs.Invalid("name", err)
	}
	return ref.Name, nil
}
