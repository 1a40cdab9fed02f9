package build

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/platforms"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A builder is the state of one build.
type builder struct {
	*session
	opts     Options
	context  contextFiles
	fileName string

	lexer  *shell.Lex
	escape rune
	// expanded counts against maxExpanded.
	expanded int
	// parsed are the Dockerfile's stages, and globalArgs the values of the ARGs before them.
	parsed     []instructions.Stage
	globalArgs map[string]string
	// stages has each stage that has been built, by its number, and nil for one that is being built.
	stages map[int]*stage
}

// A stage is an image that is being built.
type stage struct {
	image draftImage
	// args are the values of the ARGs that are in scope.
	args map[string]string
	// hasOwnCmd says that CMD is this stage's, so that ENTRYPOINT leaves it.
	hasOwnCmd bool
}

func (b *builder) close() {
	if b.context.root != nil {
		b.context.root.Close()
	}
}

// load reads and parses the Dockerfile, and works out the ARGs before its first stage.
func (b *builder) load() error {
	text, err := b.openContext()
	if err != nil {
		return err
	}
	text = strings.ReplaceAll(text, "\r\n", "\n") // or each line of a here-document would end in one
	if syntax, _, where, ok := parser.DetectSyntax([]byte(text)); ok && !strings.Contains(syntax, "docker/dockerfile") {
		return b.errorAt(where, "", unsupported("the syntax %.80q", syntax))
	}
	tree, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return b.syntaxError(err)
	}
	var globals []instructions.ArgCommand
	if b.parsed, globals, err = instructions.Parse(tree.AST, nil); err != nil {
		return b.syntaxError(err)
	}
	if len(b.parsed) == 0 {
		return b.syntaxError(errors.New("there is no FROM"))
	}
	b.escape = tree.EscapeToken
	b.lexer = shell.NewLex(tree.EscapeToken)

	b.globalArgs = map[string]string{}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(b.globalArgs, map[string]string{
			side + "PLATFORM": "linux/" + runtime.GOARCH,
			side + "OS":       "linux", side + "ARCH": runtime.GOARCH, side + "VARIANT": "",
		})
	}
	for _, command := range globals {
		if err := b.declareArgs(&stage{args: b.globalArgs}, &command); err != nil {
			return b.errorAt(command.Location(), command.String(), err)
		}
	}
	return nil
}

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errors.ErrUnsupported, fmt.Sprintf(format, args...))
}

// syntaxError returns the parser's error with its line.
func (b *builder) syntaxError(err error) error {
	var where []parser.Range
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 {
		where = located.Locations[0]
	}
	return b.errorAt(where, "", fmt.Errorf("%w: %s", sandbox.ErrInvalid, err.Error()))
}

// errorAt returns the error of an instruction, unless err is that of an earlier stage's.
func (b *builder) errorAt(where []parser.Range, text string, err error) error {
	failure, ok := errors.AsType[*StepError](err)
	if !ok {
		failure = &StepError{Err: err}
	}
	if failure.File == "" {
		log := failure.Log
		failure.File, failure.Step = b.fileName, stepAt(where, text)
		failure.Log = log
	}
	return failure
}

func stepAt(where []parser.Range, text string) Step {
	first, _, _ := strings.Cut(text, "\n")
	step := Step{Line: 1, Text: printable.Line(fmt.Sprintf("%.200s", strings.Join(strings.Fields(first), " ")))}
	if len(where) > 0 {
		step.Line = max(1, where[0].Start.Line)
	}
	return step
}

// asStep reports an instruction's start and end around work, which may add to what is reported.
func (b *builder) asStep(ctx context.Context, where []parser.Range, text string, work func(*Step) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	step := stepAt(where, text)
	if b.opts.OnStep != nil {
		b.opts.OnStep(step)
	}
	if err := work(&step); err != nil {
		return b.errorAt(where, text, err)
	}
	step.Done = true
	if b.opts.OnStep != nil {
		b.opts.OnStep(step)
	}
	return nil
}

// buildTarget builds the stage that the options name, and only those that it needs.
func (b *builder) buildTarget(ctx context.Context) (*stage, error) {
	number := len(b.parsed) - 1
	if b.opts.Target != "" {
		var ok bool
		if number, ok = instructions.HasStage(b.parsed, b.opts.Target); !ok {
			return nil, errs.Invalidf("target", "%s has no stage %.80q", b.fileName, b.opts.Target)
		}
	}
	return b.buildStage(ctx, number)
}

// buildStage builds a stage, once.
func (b *builder) buildStage(ctx context.Context, number int) (*stage, error) {
	if s, isBegun := b.stages[number]; isBegun {
		if s == nil {
			return nil, fmt.Errorf("%w: stage %d needs itself", sandbox.ErrInvalid, number)
		}
		return s, nil
	}
	b.stages[number] = nil
	parsed := b.parsed[number]
	s, err := b.from(ctx, number)
	if err != nil {
		return nil, b.errorAt(parsed.Location, parsed.SourceCode, err)
	}
	triggers := s.image.Config.OnBuild
	s.image.Config.OnBuild = nil
	for _, trigger := range triggers {
		command, err := parseTrigger(trigger)
		if err == nil {
			err = b.obey(ctx, s, command, parsed.Location)
		}
		if err != nil {
			return nil, b.errorAt(parsed.Location, "ONBUILD "+trigger, err)
		}
	}
	for _, command := range parsed.Commands {
		if err := b.obey(ctx, s, command, command.Location()); err != nil {
			return nil, err
		}
	}
	b.stages[number] = s
	return s, nil
}

// parseTrigger parses what a base image's ONBUILD has left.
func parseTrigger(text string) (instructions.Command, error) {
	tree, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	if len(tree.AST.Children) != 1 {
		return nil, errors.New("it is not one instruction")
	}
	return instructions.ParseCommand(tree.AST.Children[0])
}

// from returns the start of a stage: an earlier stage, or an image.
func (b *builder) from(ctx context.Context, number int) (s *stage, _ error) {
	parsed := b.parsed[number]
	expand := b.expander(&stage{args: b.globalArgs})
	base, err := expand(parsed.BaseName)
	if err != nil {
		return nil, err
	}
	platform, err := expand(parsed.Platform)
	if err != nil {
		return nil, err
	}
	if wanted, err := platforms.Parse(platform); platform != "" && (err != nil || wanted.Architecture != runtime.GOARCH) {
		return nil, unsupported("the platform %.40q, since this machine is linux/%s", platform, runtime.GOARCH)
	}
	s = &stage{args: map[string]string{}}
	if earlier, isStage := instructions.HasStage(b.parsed[:number], base); isStage && base != "" {
		parent, err := b.buildStage(ctx, earlier)
		if err != nil {
			return nil, err
		}
		s.image, s.args = parent.image.clone(), maps.Clone(parent.args)
		return s, b.asStep(ctx, parsed.Location, parsed.SourceCode, func(*Step) error { return nil })
	}
	err = b.asStep(ctx, parsed.Location, parsed.SourceCode, func(*Step) (err error) {
		s.image, err = b.baseImage(ctx, base)
		return err
	})
	if _, hasPath := s.variables()["PATH"]; !hasPath {
		s.setEnv("PATH", defaultPath)
	}
	if base == "scratch" {
		s.image.Config.WorkingDir = "/"
	}
	return s, err
}

// baseImage returns an image that the Dockerfile names.
func (b *builder) baseImage(ctx context.Context, name string) (draftImage, error) {
	text, isReplaced := b.opts.Images[name]
	if !isReplaced {
		if name == "scratch" {
			return scratch(), nil
		}
		text = name
		ref, err := imageref.Parse(name)
		if err != nil || ref.Kind != imageref.Registry && ref.Kind != imageref.Built {
			return draftImage{}, fmt.Errorf("%w: %.100q is no stage, no image of a registry and no built:NAME",
				sandbox.ErrInvalid, name)
		}
		if b.opts.AllowImage != nil {
			if err := b.opts.AllowImage(name); err != nil {
				return draftImage{}, err
			}
		}
	}
	ref, err := b.host.AdmitImage(text)
	if err != nil {
		return draftImage{}, err
	}
	return b.importImage(ctx, ref, b.opts.Spec.Pull, "")
}

// imageFrom returns the stage or the image that a --from names.
func (b *builder) imageFrom(ctx context.Context, s *stage, from string) (draftImage, error) {
	from, err := b.expander(&stage{args: description.Merged(b.globalArgs, s.variables())})(from)
	if err != nil {
		return draftImage{}, err
	}
	number, isStage := instructions.HasStage(b.parsed, from)
	if index, err := strconv.Atoi(from); err == nil {
		if index < 0 || index >= len(b.parsed) {
			return draftImage{}, fmt.Errorf("%w: there is no stage %d", sandbox.ErrInvalid, index)
		}
		number, isStage = index, true
	}
	if !isStage || from == "" {
		return b.baseImage(ctx, from)
	}
	other, err := b.buildStage(ctx, number)
	if err != nil {
		return draftImage{}, err
	}
	return other.image, nil
}

// obey carries out one instruction.
func (b *builder) obey(ctx context.Context, s *stage, command instructions.Command, where []parser.Range) error {
	text := fmt.Sprint(command)
	if err := b.expandAll(s, command); err != nil {
		return b.errorAt(where, text, errs.Wrap(sandbox.ErrInvalid, err))
	}
	// The stages that it needs come first, so that steps are reported one at a time.
	sources := map[string]draftImage{}
	for _, from := range fromsOf(command) {
		img, err := b.imageFrom(ctx, s, from)
		if err != nil {
			return b.errorAt(where, text, err)
		}
		sources[from] = img
	}
	return b.asStep(ctx, where, text, func(step *Step) (err error) {
		var result built.Step
		j := &job{builder: b, stage: s, sources: sources, step: step}
		switch command := command.(type) {
		case *instructions.RunCommand:
			result, err = j.run(ctx, command)
		case *instructions.CopyCommand:
			result, err = j.copy(ctx, command)
		case *instructions.AddCommand:
			result, err = j.add(ctx, command)
		case *instructions.WorkdirCommand:
			result, err = j.workdir(ctx, command)
		default:
			err = b.configure(s, command)
		}
		s.image.add(result, text)
		return err
	})
}

// fromsOf returns the value of each --from in an instruction.
func fromsOf(command instructions.Command) (froms []string) {
	switch command := command.(type) {
	case *instructions.CopyCommand:
		froms = append(froms, command.From)
	case *instructions.RunCommand:
		for _, m := range instructions.GetMounts(command) {
			froms = append(froms, m.From)
		}
	}
	return slices.DeleteFunc(froms, func(from string) bool { return from == "" })
}
