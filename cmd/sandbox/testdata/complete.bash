# Prints what bash offers when Tab is pressed at the end of the line in $1.

# The script needs this one function of the package bash-completion.
_get_comp_words_by_ref() {
	words=("${COMP_WORDS[@]}") cword=$COMP_CWORD cur=${COMP_WORDS[COMP_CWORD]} prev=${COMP_WORDS[COMP_CWORD - 1]}
}
compopt() { :; } # the builtin works only under a real Tab
source <(sandbox completion bash)

read -ra COMP_WORDS <<<"$1"
[[ $1 != *" " ]] || COMP_WORDS+=("")
COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMP_LINE=$1 COMP_POINT=${#1}
COMP_TYPE=37 # a menu, which has no descriptions
[[ $(complete -p sandbox) =~ -F\ ([^ ]+) ]] && "${BASH_REMATCH[1]}"
echo "${COMPREPLY[*]//\\/}"
