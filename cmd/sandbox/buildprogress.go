package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A buildProgress shows a build on standard error: each step, and what it prints.
type buildProgress struct {
	// quiet shows only a step that fails, and skipCached only the steps that do work.
	quiet, skipCached bool
	// hint is added to the error of a RUN that has failed.
	hint string
	// logs are those of the steps that have had a sandbox.
	logs []string

	mu sync.Mutex
	// heading is the present step, until it has been shown. line is what it has printed since its last line break.
	heading string
	line    []byte
}

// build is [build.Build] with progress.
func (p *buildProgress) build(ctx context.Context, m *sandbox.Manager, opts build.Options) (build.Image, error) {
	opts.OnStep = p.noteStep
	if !p.quiet {
		opts.Output = p
	}
	if enter := opts.OnFailure; enter != nil {
		opts.OnFailure = func(ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd) {
			p.flush()
			enter(ctx, sb, cmd)
		}
	}
	img, err := build.Build(ctx, m, opts)
	failure, isStep := errors.AsType[*build.StepError](err)
	if !isStep {
		return img, err
	}
	if failure.Log != "" {
		p.logs = append(p.logs, failure.Log)
	}
	if p.quiet {
		_, _ = p.Write(failure.Output) // it cannot fail
	}
	p.flush()
	var advice []string
	for _, denial := range failure.Denied {
		if rule := ruleToAllow(denial); rule != "" {
			advice = append(advice, "--allow", rule)
		}
	}
	switch {
	case len(advice) > 0:
		return img, fmt.Errorf("%w; try again with %s", err, strings.Join(advice, " "))
	case len(failure.Output) > 0:
		return img, fmt.Errorf("%w%s", err, p.hint)
	}
	return img, err
}

func (p *buildProgress) noteStep(step build.Step) {
	if step.Log != "" {
		p.logs = append(p.logs, step.Log)
	}
	if step.Done {
		p.flush()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !step.Done:
		p.heading = fmt.Sprintf("[%d] %s", step.Line, step.Text)
		if isTerminal(standardError.file) && !p.quiet && !p.skipCached {
			fmt.Fprintf(standardError, "%.*s\r", max(int(terminalSize().Cols)-1, 1), p.heading)
		}
	case p.quiet, p.skipCached && step.Log == "":
		p.heading = ""
	case step.Cached:
		p.heading += " (cached)"
		fallthrough
	default:
		p.showHeadingLocked()
	}
}

func (p *buildProgress) showHeadingLocked() {
	if p.heading != "" {
		fmt.Fprintln(standardError, p.heading)
		p.heading = ""
	}
}

// Write shows a step's output by the line, without its control characters.
func (p *buildProgress) Write(data []byte) (int, error) {
	const maxLine = 4 << 10
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range data {
		if b == '\n' || b == '\r' || len(p.line) == maxLine {
			p.showLineLocked()
		}
		if b != '\n' && b != '\r' {
			p.line = append(p.line, b)
		}
	}
	return len(data), nil
}

// colour matches the escape sequences that only set a colour.
var colour = regexp.MustCompile("\x1b\\[[0-9;]*m")

func (p *buildProgress) showLineLocked() {
	if len(p.line) > 0 {
		p.showHeadingLocked()
		text := strings.ReplaceAll(colour.ReplaceAllString(string(p.line), ""), "\t", "    ")
		fmt.Fprintln(standardError, "   ", printable.Line(text))
		p.line = p.line[:0]
	}
}

func (p *buildProgress) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.showLineLocked()
}

// buildOnDemand is [build.OnDemand], which shows the steps that are not cached.
func buildOnDemand(ctx context.Context, m *sandbox.Manager, path, name string, spec sandbox.Spec) (string, error) {
	img, err := (&buildProgress{skipCached: true}).build(ctx, m, build.OptionsFor(path, name, spec))
	return img.Ref, err
}
