// Spells a C type by what decides how it is passed, for test_system_abi.py.

#include <cstddef>
#include <cstdio>
#include <string>
#include <type_traits>

// 0 for void and for opaque types.
template <class T, class = void> constexpr size_t size_of = 0;
template <class T>
constexpr size_t size_of<T, std::enable_if_t<std::is_object_v<T> && sizeof(T) != 0>> = sizeof(T);

template <class T> std::string spell();

template <class Result, class... Parameters>
std::string spell_function(Result (*)(Parameters...), std::string rest = "") {
    return "fn(" + ((spell<Parameters>() + ",") + ... + rest) + ")" + spell<Result>();
}

template <class Result, class... Parameters>
std::string spell_function(Result (*)(Parameters..., ...)) {
    return spell_function((Result(*)(Parameters...))nullptr, "...,");
}

template <class T> std::string spell() {
    using Target = std::remove_pointer_t<T>;
    if constexpr (std::is_function_v<Target>) {
        return spell_function((Target *)nullptr);
    } else if constexpr (std::is_pointer_v<T>) {
        return "*" + std::to_string(size_of<Target>);
    } else {
        std::string kind = std::is_void_v<T>        ? "void"
                           : std::is_enum_v<T>      ? "enum"
                           : !std::is_integral_v<T> ? "other"
                           : std::is_signed_v<T>    ? "signed"
                                                    : "unsigned";
        return kind + std::to_string(size_of<T>);
    }
}
