package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/workspace"
)

// maxReviewed bounds the patch that is shown on a terminal.
const maxReviewed = 16 << 20

// reviewEach shows each changed file's diff, asks for a yes or a no, and then applies the files that have had a yes.
func (f *deliveryFlags) reviewEach(ctx context.Context, changes *workspace.Changes) error {
	var review workspace.Review
	skipped := map[string]bool{}
	skip := func(name string) {
		review.Skip = append(review.Skip, name)
		skipped[path.Clean(filepath.ToSlash(name))] = true
	}
	isSkipped := func(file workspace.File) bool { return isUnder(skipped, file.Path) || isUnder(skipped, file.OldPath) }
	for _, name := range f.review.Skip {
		if name != "" { // which names nothing, though it cleans to "."
			skip(name)
		}
	}
	for _, file := range changes.Files() {
		if file.Refused != nil && !isSkipped(file) {
			tell("%s cannot leave: %s", printable.Line(file.Path), printable.Line(forUser(file.Refused.Error())))
			skip(file.Path)
		}
		review.Approve = append(review.Approve, file.Path) // a file without a yes is skipped
	}
	offered := slices.DeleteFunc(changes.Files(), isSkipped)
	diffs, err := diffsOf(ctx, changes, review, offered)
	if err != nil {
		return err
	}
	answers := readLines(os.Stdin)
	for i, file := range offered {
		if isSkipped(file) { // it lies in a directory that was to replace a file, which has had a no
			tell("%s stays behind with the path above it", printable.Line(file.Path))
			continue
		}
		showDiff(diffs[i])
		isWanted, err := askToApply(ctx, file, answers)
		if err != nil {
			return err
		}
		if !isWanted {
			skip(file.Path)
		}
	}
	if err := changes.Apply(ctx, review); err != nil {
		return err
	}
	tell("%d of %d changed files are applied", len(slices.DeleteFunc(offered, isSkipped)), len(changes.Files()))
	return nil
}

// isUnder reports whether set has a relative path, or a directory above it. It has no empty path.
func isUnder(set map[string]bool, name string) bool {
	if name == "" {
		return false
	}
	for !set[name] && name != "." {
		name = path.Dir(name)
	}
	return set[name]
}

// diffsOf returns the part of the patch for each of the files that review does not skip.
func diffsOf(
	ctx context.Context, changes *workspace.Changes, review workspace.Review, files []workspace.File,
) (diffs []string, _ error) {
	reader, writer := io.Pipe()
	defer reader.Close()
	go func() { writer.CloseWithError(changes.WritePatch(ctx, writer, review)) }()
	patch, err := io.ReadAll(io.LimitReader(reader, maxReviewed+1))
	if err != nil {
		return nil, err
	}
	if len(patch) > maxReviewed {
		return nil, fmt.Errorf("the patch has more than %d MiB; use --patch FILE, --apply or --skip PATH", maxReviewed>>20)
	}
	const header = "\ndiff --git " // no line of a file's contents starts so in a patch
	parts := strings.Split("\n"+string(patch), header)[1:]
	for _, file := range files {
		count := 1
		if file.OldMode != 0 && file.Mode != 0 && file.OldMode.Type() != file.Mode.Type() {
			count = 2 // a file that becomes a link, or the reverse, is removed and added
		}
		if count > len(parts) {
			break
		}
		diffs = append(diffs, header[1:]+strings.Join(parts[:count], header))
		parts = parts[count:]
	}
	if len(diffs) != len(files) || len(parts) > 0 {
		return nil, errors.New("the patch cannot be shown file by file; use --patch FILE")
	}
	return diffs, nil
}

// diffColours has the terminal's code for a line of a diff, by the line's first byte.
var diffColours = map[byte]string{'+': "32", '-': "31", '@': "36", 'd': "1"}

// showDiff prints a diff with all that could act on the terminal escaped.
func showDiff(diff string) {
	isBinary := false
	for line := range strings.Lines(diff) {
		if line == "GIT binary patch\n" {
			isBinary = true
			fmt.Fprintln(standardOutput, "(binary, or too large to show)")
		}
		if isBinary = isBinary && !strings.HasPrefix(line, "diff --git "); isBinary {
			continue
		}
		text := printable.Whole(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    "))
		if colour := diffColours[line[0]]; colour != "" && os.Getenv("NO_COLOR") == "" {
			text = "\x1b[" + colour + "m" + text + "\x1b[m"
		}
		fmt.Fprintln(standardOutput, text)
	}
}

// readLines passes on a terminal's lines, so that a signal can end the wait for one.
func readLines(input io.Reader) <-chan string {
	lines := make(chan string)
	go func() {
		defer close(lines)
		for scanner := bufio.NewScanner(input); scanner.Scan(); {
			lines <- scanner.Text()
		}
	}()
	return lines
}

func askToApply(ctx context.Context, file workspace.File, answers <-chan string) (isWanted bool, _ error) {
	warning := ""
	if file.NeedsApproval {
		warning = ", which needs approval since it can run by itself or uncover a file"
	}
	for {
		fmt.Fprintf(standardOutput, "Apply %s%s? [y/n] ", printable.Line(file.Path), warning)
		select {
		case <-ctx.Done():
			return false, ctx.Err()
		case answer, isOpen := <-answers:
			if !isOpen {
				return false, errors.New("the input has ended, so nothing is applied")
			}
			switch strings.ToLower(strings.TrimSpace(answer)) {
			case "y", "yes":
				return true, nil
			case "n", "no":
				return false, nil
			}
		}
	}
}
